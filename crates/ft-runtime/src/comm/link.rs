//! The wire protocol between a rank and the coordinator.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    sync::Mutex,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{JobFailure, Timeouts, lock};

/// A long message is sent in chunks of this size, so that heartbeats can pass between them.
pub const CHUNK_BYTES: usize = 1 << 20;
/// The size limit of a frame's header, and of its payload.
const MAX_FRAME_BYTES: usize = 16 * CHUNK_BYTES;

/// An independent stream of messages. Messages between two ranks keep their order within a channel, and
/// only one thread may use a channel at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Channel {
    /// The channel of the training thread.
    Main,
    /// The channel of the thread that saves checkpoints.
    Checkpoint,
    /// Requests to the [`Service`](super::Service) of this number.
    Request(usize),
    /// That service's replies.
    Reply(usize),
}

/// A frame's header, sent as JSON. `Chunk` and `Put` are followed by a payload of bytes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The first frame that a rank sends after the handshake.
    Hello(JoinRequest),
    /// The coordinator's first frame, sent once all ranks have joined. It lists the node of each rank.
    Welcome(Vec<usize>),
    Heartbeat(Activity),
    /// Part of a message. `peer` is the receiver on the way to the coordinator, and the sender on the way
    /// from it.
    Chunk {
        peer: usize,
        channel: Channel,
        last: bool,
    },
    /// Sets this key to the payload in every rank's copy of the key-value store.
    Put(String),
    Failed(JobFailure),
    /// The rank has finished, so the end of its heartbeats is not a failure.
    Goodbye,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub rank: usize,
    pub size: usize,
    pub node: usize,
    pub host: String,
}

/// What a rank reports in each heartbeat, so that the coordinator can tell a hung rank from those that wait
/// for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    #[default]
    Working,
    /// Waiting for other ranks. The number distinguishes one wait from the next.
    Waiting(u64),
    /// Doing work that is exempt from `ddp_timeout`.
    WithoutTimeout,
}

/// A connection that one thread reads and any may write.
pub struct Link {
    stream: TcpStream,
    writing: Mutex<()>,
    heartbeat_timeout: Duration,
}

impl Link {
    pub fn new(stream: TcpStream, timeouts: Timeouts) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeouts.heartbeat))?;
        Ok(Self {
            stream,
            writing: Mutex::default(),
            heartbeat_timeout: timeouts.heartbeat,
        })
    }

    /// A rank's end of the link. The coordinator stalls while it writes to a frozen rank, so this end times
    /// out a little later than the coordinator does, and learns which rank froze.
    pub fn to_coordinator(stream: TcpStream, timeouts: Timeouts) -> io::Result<Self> {
        let link = Self::new(stream, timeouts)?;
        let patience = timeouts.heartbeat + 2 * timeouts.heartbeat_interval();
        link.stream.set_read_timeout(Some(patience)).map(|()| link)
    }

    /// Sends a frame and ignores errors: the thread that reads the link reports a broken one, so that it is
    /// reported once.
    pub fn send(&self, frame: &Frame, bytes: &[u8]) {
        let _writing = lock(&self.writing);
        let _ = self.write(frame, bytes);
    }

    /// Sends a message to the rank that joined as `peer`.
    pub fn send_message(&self, peer: usize, channel: Channel, message: &[u8]) {
        let (whole, rest) = message.as_chunks::<CHUNK_BYTES>();
        let chunk = |last| Frame::Chunk {
            peer,
            channel,
            last,
        };
        (whole.iter()).for_each(|bytes| self.send(&chunk(false), bytes));
        self.send(&chunk(true), rest);
    }

    fn write(&self, frame: &Frame, bytes: &[u8]) -> io::Result<()> {
        let frame = serde_json::to_vec(frame)?;
        let lengths = [frame.len(), bytes.len()].map(|length| (length as u32).to_le_bytes());
        (&self.stream).write_all(&[lengths.as_flattened(), &frame, bytes].concat())
    }

    /// Reads the next frame and its payload. An error is a phrase to follow the peer's name, such as "is
    /// gone".
    pub fn receive(&self) -> Result<(Frame, Vec<u8>), String> {
        self.read().map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => format!(
                "has been silent for {} s (heartbeat_timeout): it is frozen, or the network to it is down",
                self.heartbeat_timeout.as_secs_f64()
            ),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                "is gone: its process ended without reporting an error".into()
            }
            _ => format!("cannot be read from: {error}"),
        })
    }

    fn read(&self) -> io::Result<(Frame, Vec<u8>)> {
        let mut lengths = [[0; 4]; 2];
        (&self.stream).read_exact(lengths.as_flattened_mut())?;
        let part = |length| {
            let length = u32::from_le_bytes(length) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(io::Error::other(format!("a frame has {length} bytes")));
            }
            let mut bytes = vec![0; length];
            (&self.stream).read_exact(&mut bytes).map(|()| bytes)
        };
        let frame = serde_json::from_slice(&part(lengths[0])?)?;
        Ok((frame, part(lengths[1])?))
    }

    /// Shuts the socket down, which unblocks any thread that is reading or writing it.
    pub fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
