//! A program bound to addresses: its steps for the state's current location, and their CUDA graphs.

use std::collections::HashSet;

use anyhow::Result;
use candle_core::Tensor;

use super::{
    attention::RaggedMasks,
    executable::{GpuExecutable, LoweredProgram, StepGroup},
    inspect::{self, fetch},
    layout::Addresses,
    piecewise::Pieces,
    store::DeviceStore,
};
use crate::{
    backend::{Probe, check_input, native::CpuBuffer},
    kernels::cuda::Driver,
};
use ft_graph::{Feeds, Graph, Input, Value};

pub struct BoundProgram<D: Driver> {
    /// The store's generation when the program was bound. In a later one, the addresses may be
    /// stale.
    pub generation: usize,
    /// The backend's run count when this program last ran.
    pub last_run: usize,
    addresses: Addresses,
    groups: Vec<StepGroup>,
    /// The state that the program writes, each with whether it also writes that state's bf16 copy.
    written: Vec<(Input, bool)>,
    pub pieces: Pieces<D>,
}

impl<D: Driver> BoundProgram<D> {
    pub fn new(
        graph: &Graph,
        lowered: LoweredProgram,
        addresses: Addresses,
        generation: usize,
        uses_cudnn: bool,
    ) -> Self {
        let updated: HashSet<Value> = graph.updates.iter().map(|&(state, _)| state).collect();
        let written = (graph.state.iter())
            .filter(|input| updated.contains(&input.value))
            .map(|input| {
                (
                    input.clone(),
                    lowered.bf16_copies_written.contains(&input.value),
                )
            })
            .collect();
        Self {
            generation,
            last_run: 0,
            addresses,
            pieces: Pieces::new(&lowered.groups, uses_cudnn),
            groups: lowered.groups,
            written,
        }
    }

    pub fn run(
        &mut self,
        driver: &mut D,
        executable: &GpuExecutable,
        store: &mut DeviceStore,
        (feeds, masks): (&Feeds, &RaggedMasks),
        probe: Probe,
    ) -> Result<Vec<Tensor>> {
        self.feed(driver, executable, feeds)?;
        let ran = match probe {
            Probe::None if !self.groups.iter().any(|group| group.falls_back) => {
                self.pieces.launch(driver, &self.groups, masks)
            }
            probe => inspect::run(
                driver,
                executable,
                &self.addresses,
                &self.groups,
                masks,
                probe,
            ),
        };
        for (Input { name, value }, with_bf16_copy) in &self.written {
            store.mark_written(name, *with_bf16_copy);
            match executable.lazy_zeros.left_unwritten.contains(value) {
                true => store.lazy_zeros.insert(name.clone()),
                false => store.lazy_zeros.remove(name),
            };
        }
        ran?;
        let read = |&output: &Value| fetch(driver, executable, &self.addresses, output);
        executable.graph().outputs.iter().map(read).collect()
    }

    /// Uploads all the feeds in one copy.
    fn feed(&self, driver: &mut D, executable: &GpuExecutable, feeds: &Feeds) -> Result<()> {
        let (graph, layout) = (executable.graph(), &executable.layout);
        let mut bytes = Vec::with_capacity(layout.feed_bytes);
        for (index, input) in graph.feeds.iter().enumerate() {
            bytes.resize(layout.feed_offset(index), 0);
            bytes.extend_from_slice(
                CpuBuffer::new(check_input(graph, input, feeds.get(&*input.name))?)?.bytes(),
            );
        }
        if bytes.is_empty() {
            Ok(())
        } else {
            driver.upload(&bytes, self.addresses.device)
        }
    }
}
