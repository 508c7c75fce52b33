//! Chooses between cuDNN and ft's attention kernels, for each run of a program.
//!
//! A mask is data, so a program cannot know whether cuDNN can express it. The host has the spans that
//! it feeds, though, and checks every one of them before each run. The choice depends on nothing else,
//! so a resumed run makes the same one.

use std::collections::HashMap;

use anyhow::Result;

use super::lower::PlacedNode;
use crate::{
    backend::check_input,
    kernels::cuda::{
        Driver, GpuProperties, Step,
        cudnn::{FusedAttention, Sequences},
    },
};
use ft_graph::{Feeds, Graph, Value};

/// An attention node that cuDNN can run if its spans allow.
#[derive(Clone, Copy)]
pub struct CudnnCandidate {
    /// The feed that holds the mask.
    pub spans: Value,
    pub fused: FusedAttention,
}

impl CudnnCandidate {
    pub fn of(placed: &PlacedNode, chip: &GpuProperties, scratch: u64) -> Option<Self> {
        let (attention, gradients) = placed.attention()?;
        let spans = placed.node.inputs[3];
        let is_fed = placed.graph.feeds.iter().any(|feed| feed.value == spans);
        let fused = FusedAttention::new(chip, scratch, attention, gradients).filter(|_| is_fed)?;
        Some(Self { spans, fused })
    }

    /// The steps that run the node through cuDNN, or `None` if ft's kernels must run it.
    pub fn steps(&self, driver: &mut impl Driver, masks: &RaggedMasks) -> Option<Vec<Step>> {
        let steps = self
            .fused
            .steps(driver.chip(), masks.0.get(&self.spans)?)?
            .list;
        let is_accepted = |step: &Step| match step {
            Step::Cudnn(call) => driver.prepare(call),
            _ => true,
        };
        steps.iter().all(is_accepted).then_some(steps)
    }
}

/// The masks of one run that suit cuDNN, by the feed that holds each.
#[derive(Default)]
pub struct RaggedMasks(HashMap<Value, Sequences>);

impl RaggedMasks {
    /// Examines the feeds whose values are in `spans`.
    pub fn of(graph: &Graph, spans: &[Value], feeds: &Feeds) -> Result<Self> {
        let mut masks = HashMap::new();
        for input in graph.feeds.iter().filter(|it| spans.contains(&it.value)) {
            let tensor = check_input(graph, input, feeds.get(&*input.name))?;
            let keys = tensor.flatten_all()?.to_vec1::<u32>()?;
            let sequences = Sequences::of(keys.as_chunks().0).filter(Sequences::suit_cudnn);
            masks.extend(sequences.map(|sequences| (input.value, sequences)));
        }
        Ok(Self(masks))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
