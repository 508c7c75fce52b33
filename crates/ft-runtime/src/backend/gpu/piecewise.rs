//! Cuts a program's steps into CUDA graphs, and the steps between them that are issued on every run.
//!
//! cuDNN's calls stay outside the graphs, because their shapes follow each micro-batch's sequences.
//! Collectives do too. NCCL would otherwise need all ranks to capture and replay in lockstep, which
//! ranks with different masks do not.

use anyhow::Result;

use super::{attention::RaggedMasks, executable::StepGroup};
use crate::kernels::cuda::{Driver, Step, Transfer};

/// Fewer steps than this are issued as fast as a graph of them is launched.
const MIN_GRAPH_STEPS: usize = 4;

enum Piece<D: Driver> {
    /// Steps that are captured on their second run. The first loads kernels and plans matmuls, and so
    /// cannot be.
    Graph(Vec<Step>, Option<D::Recording>),
    Direct(Vec<Step>),
    /// The index of an attention node's group.
    Attention(usize),
}

pub struct Pieces<D: Driver> {
    pieces: Vec<Piece<D>>,
    has_run: bool,
}

impl<D: Driver> Pieces<D> {
    pub fn new(groups: &[StepGroup], uses_cudnn: bool) -> Self {
        let has_collectives = (groups.iter().flat_map(|group| &group.steps))
            .any(|step| matches!(step, Step::Start(_, Transfer::Ranks(_))));
        // A graph must await whatever it starts, so offloads stay outside too if there is any cut.
        let is_cut = uses_cudnn || has_collectives;
        let mut pieces = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            if uses_cudnn && group.cudnn.is_some() {
                pieces.push(Piece::Attention(index));
                continue;
            }
            for step in group.steps.iter().cloned() {
                let is_direct = is_cut && matches!(step, Step::Start(..) | Step::Await(_));
                match (pieces.last_mut(), is_direct) {
                    (Some(Piece::Direct(steps)), true) | (Some(Piece::Graph(steps, _)), false) => {
                        steps.push(step)
                    }
                    (_, true) => pieces.push(Piece::Direct(vec![step])),
                    (_, false) => pieces.push(Piece::Graph(vec![step], None)),
                }
            }
        }
        let pieces = pieces.into_iter().map(|piece| match piece {
            Piece::Graph(steps, _) if steps.len() < MIN_GRAPH_STEPS => Piece::Direct(steps),
            piece => piece,
        });
        Self {
            pieces: pieces.collect(),
            has_run: false,
        }
    }

    pub fn cuda_graphs(&self) -> usize {
        (self.pieces.iter())
            .filter(|piece| matches!(piece, Piece::Graph(..)))
            .count()
    }

    /// `groups` are those that the pieces were cut from.
    pub fn launch(
        &mut self,
        driver: &mut D,
        groups: &[StepGroup],
        masks: &RaggedMasks,
    ) -> Result<()> {
        let has_run = std::mem::replace(&mut self.has_run, true);
        self.pieces.iter_mut().try_for_each(|piece| match piece {
            Piece::Graph(steps, recording) if has_run => {
                let recording = match recording {
                    Some(recording) => recording,
                    none => none.insert(driver.record(steps)?),
                };
                driver.replay(recording)
            }
            Piece::Graph(steps, _) | Piece::Direct(steps) => driver.issue(steps),
            Piece::Attention(index) => {
                let steps = groups[*index].steps_for(driver, masks);
                driver.issue(&steps)
            }
        })
    }
}
