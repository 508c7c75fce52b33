//! Runs collectives and offloads on streams of their own, and times the waits for collectives.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use cudarc::driver::{CudaEvent, CudaStream, sys::CUevent_flags};

use super::{CollectiveCall, CollectiveTransport, Memcpy, Transfer};
use ft_graph::ProcessGroup;

pub struct Transfers {
    main: Arc<CudaStream>,
    offload_stream: Arc<CudaStream>,
    /// A stream for each process group, so that a tensor-parallel collective does not queue behind
    /// FSDP's prefetch. All groups share the stream of `None` if the transport needs that.
    collective_streams: HashMap<Option<ProcessGroup>, Arc<CudaStream>>,
    pub transport: Option<Box<dyn CollectiveTransport>>,
    /// The completion event of each transfer that has not been awaited, and whether it is a collective.
    started: HashMap<usize, (CudaEvent, bool)>,
    /// The events on the main stream before and after each wait that has not been counted yet.
    waits: RefCell<Vec<[CudaEvent; 2]>>,
    waited: Cell<Duration>,
}

impl Transfers {
    pub fn new(main: Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            offload_stream: main.context().new_stream()?,
            main,
            collective_streams: HashMap::new(),
            transport: None,
            started: HashMap::new(),
            waits: RefCell::default(),
            waited: Cell::default(),
        })
    }

    /// Starts a transfer after the main stream's earlier work. `copy` issues a memcpy on a stream.
    pub fn start(
        &mut self,
        number: usize,
        transfer: &Transfer,
        copy: fn(&Memcpy, &CudaStream) -> Result<()>,
    ) -> Result<()> {
        let started = match transfer {
            Transfer::Host(memcpy) => {
                self.offload_stream.join(&self.main)?;
                copy(memcpy, &self.offload_stream)?;
                (self.offload_stream.record_event(None)?, false)
            }
            Transfer::Ranks(calls) => (self.start_collectives(calls)?, true),
        };
        self.started.insert(number, started);
        Ok(())
    }

    fn start_collectives(&mut self, calls: &[CollectiveCall]) -> Result<CudaEvent> {
        let transport = (self.transport.as_mut()).context("a collective needs other ranks")?;
        let group = calls.first().map(|call| call.collective.group);
        let stream = match (self.collective_streams)
            .entry(group.filter(|_| transport.allows_concurrency()))
        {
            Entry::Occupied(known) => known.into_mut(),
            // Collectives get a higher priority. Otherwise one would queue behind a matmul's blocks, and
            // stall the other ranks.
            Entry::Vacant(new) => new.insert(self.main.context().new_stream_with_priority(-1)?),
        };
        stream.join(&self.main)?;
        transport.start(calls, stream.cu_stream().addr())?;
        Ok(stream.record_event(None)?)
    }

    /// Makes the main stream wait for a transfer.
    pub fn join(&mut self, number: usize) -> Result<()> {
        let (done, is_collective) =
            (self.started.remove(&number)).context("a transfer never started")?;
        let before = is_collective.then(|| timestamp(&self.main)).transpose()?;
        self.main.wait(&done)?;
        if let Some(before) = before {
            self.waits.get_mut().push([before, timestamp(&self.main)?]);
        }
        Ok(())
    }

    /// Adds up the waits so far. The main stream must be idle.
    pub fn count_waits(&self) -> Result<()> {
        for marks in self.waits.take() {
            self.waited.set(self.waited.get() + between(&marks)?);
        }
        Ok(())
    }

    pub fn waited(&self) -> Option<Duration> {
        self.transport.as_ref().map(|_| self.waited.get())
    }
}

/// An event that takes the time at which the stream reaches it.
pub fn timestamp(stream: &CudaStream) -> Result<CudaEvent> {
    Ok(stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
}

pub fn between([start, end]: &[CudaEvent; 2]) -> Result<Duration> {
    Ok(Duration::from_secs_f32(
        start.elapsed_ms(end)?.max(0.0) / 1e3,
    ))
}
