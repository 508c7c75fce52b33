//! The interfaces through which steps reach a GPU, or the emulator.

use std::time::Duration;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{CollectiveCall, GpuProperties, Step, cudnn};

/// Executes steps asynchronously and in order, like a CUDA stream.
pub trait Driver: Send {
    /// Captured steps that are cheap to replay: a CUDA graph.
    type Recording: Send;

    fn chip(&self) -> &GpuProperties;

    /// The Candle device whose tensors steps can address. Its ops run on the same stream as the steps.
    fn device(&self) -> &Device;

    fn free_bytes(&self) -> Result<usize>;

    /// The address of a dense tensor on the device.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// Allocates the pinned host buffer that activations are offloaded to, and returns its address. It
    /// replaces any earlier buffer.
    fn pin_host_memory(&mut self, bytes: usize) -> Result<u64>;

    /// Copies bytes to the device on the main stream. This is for weights, which are too large for the
    /// staging buffers.
    fn load(&mut self, bytes: &[u8], to: u64) -> Result<()> {
        self.upload(bytes, to)
    }

    /// Copies a program's inputs to the device, overlapping the copy with earlier work.
    fn upload(&mut self, bytes: &[u8], to: u64) -> Result<()>;

    /// Copies from the device into `bytes`. Call [`Self::finish`] first.
    fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()>;

    fn has_cudnn(&self) -> bool;

    /// Has cuDNN compile the call's graph, if it is new, and returns whether the call can be issued.
    fn prepare(&mut self, call: &cudnn::Call) -> bool;

    fn issue(&mut self, steps: &[Step]) -> Result<()>;

    /// Captures steps without running them. They must have been issued once before, so that their kernels
    /// and matmul plans exist.
    fn record(&mut self, steps: &[Step]) -> Result<Self::Recording>;

    fn replay(&mut self, recording: &Self::Recording) -> Result<()>;

    /// Issues each list of steps in turn, and returns the time that each took on the device.
    fn time(&mut self, runs: &[&[Step]]) -> Result<Vec<Duration>>;

    /// Waits for all issued steps, and fails if any of them did.
    fn finish(&self) -> Result<()>;

    /// The total time for which finished steps waited for collectives, if there are other ranks.
    fn collective_wait(&self) -> Option<Duration>;
}

/// Runs collectives between GPUs, as NCCL does.
pub trait CollectiveTransport: Send {
    /// Whether different process groups may use different streams. If not, collectives that overlap
    /// could deadlock.
    fn allows_concurrency(&self) -> bool;

    /// Starts these collectives as one group on a CUDA stream. A process group's first collective blocks
    /// until all its ranks have joined.
    fn start(&mut self, calls: &[CollectiveCall], stream: usize) -> Result<()>;

    /// Polls until `is_done` returns true. It fails as soon as the job does, since a collective with a lost
    /// rank never ends.
    fn wait(&self, is_done: &dyn Fn() -> Result<bool>) -> Result<()>;
}
