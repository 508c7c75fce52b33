//! Bounds the sequences and the host memory that requests hold, from arrival to response.

use std::sync::Arc;

use axum::http::StatusCode;
use bytesize::ByteSize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, ApiResult};

/// The least memory for the bodies, prompts and responses of all requests together.
const MIN_MEMORY: usize = 1 << 30;

/// What all requests share. A request that finds too little is refused, and does not wait.
#[derive(Clone)]
pub struct Capacity {
    sequences: Pool,
    kibibytes: Pool,
}

#[derive(Clone)]
struct Pool {
    free: Arc<Semaphore>,
    size: usize,
}

impl Pool {
    fn new(size: usize) -> Self {
        let size = size.min(u32::MAX as usize);
        let free = Semaphore::new(size).into();
        Self { free, size }
    }

    /// Grows `held` to `total`, which is at most the pool's size.
    fn grow(&self, held: &mut Option<OwnedSemaphorePermit>, total: usize) -> ApiResult<()> {
        let more = total.saturating_sub(held.as_ref().map_or(0, |it| it.num_permits()));
        let taken = self.free.clone().try_acquire_many_owned(more as u32);
        let mut taken = taken.map_err(|_| {
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "rate_limit_exceeded",
                "the server's queue is full; try again shortly",
            )
        })?;
        if let Some(earlier) = held.take() {
            taken.merge(earlier);
        }
        *held = Some(taken);
        Ok(())
    }
}

impl Capacity {
    pub fn new(sequences: usize, max_body_bytes: usize) -> Self {
        Self {
            sequences: Pool::new(sequences),
            kibibytes: Pool::new(MIN_MEMORY.max(max_body_bytes.saturating_mul(4)) >> 10),
        }
    }

    /// Admits a request, with its first sequence.
    pub fn admit(&self) -> ApiResult<Reservation> {
        let mut reservation = Reservation {
            capacity: self.clone(),
            sequences: None,
            kibibytes: None,
            bytes: 0,
        };
        reservation.set_sequences(1).map(|()| reservation)
    }

    /// The sequences that are running or waiting.
    pub fn sequences_in_use(&self) -> usize {
        self.sequences.size - self.sequences.free.available_permits()
    }
}

/// One request's share, which is returned on drop.
pub struct Reservation {
    capacity: Capacity,
    sequences: Option<OwnedSemaphorePermit>,
    kibibytes: Option<OwnedSemaphorePermit>,
    bytes: usize,
}

impl Reservation {
    pub fn set_sequences(&mut self, count: usize) -> ApiResult<()> {
        let pool = &self.capacity.sequences;
        if count > pool.size {
            return Err(ApiError::bad_request(format!(
                "the request asks for {count} answers, and this server holds at most {}; send \
                 fewer prompts or a lower `n`, or raise --max-queue",
                pool.size
            )));
        }
        pool.grow(&mut self.sequences, count)
    }

    /// Frees the sequences before the response is written, so that its client finds them free.
    pub fn release_sequences(&mut self) {
        self.sequences = None;
    }

    pub fn add_bytes(&mut self, bytes: usize) -> ApiResult<()> {
        let pool = &self.capacity.kibibytes;
        self.bytes += bytes;
        let total = self.bytes.div_ceil(1 << 10);
        if total > pool.size {
            return Err(ApiError::bad_request(format!(
                "the request and its response would take over {} of the server's memory; ask for \
                 less at a time",
                ByteSize::kib(pool.size as u64)
            )));
        }
        pool.grow(&mut self.kibibytes, total)
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[test]
    fn memory_is_shared_and_returned() {
        let status = |result: ApiResult<()>| result.unwrap_err().into_response().status().as_u16();
        let capacity = Capacity::new(4, 0);
        let [mut first, mut second, mut third] = [(); 3].map(|()| capacity.admit().unwrap());
        first.add_bytes(MIN_MEMORY / 2).unwrap();
        first.add_bytes(MIN_MEMORY / 2).unwrap();
        assert_eq!(status(second.add_bytes(1)), 429);
        drop(first);
        third.add_bytes(MIN_MEMORY).unwrap();
        assert_eq!(status(third.add_bytes(1)), 400);
    }
}
