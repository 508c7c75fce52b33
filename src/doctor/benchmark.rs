//! Times one collective as a program of the backend, and checks every element of its result.

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::measurements::{Sample, Timing};
use ft_graph::{Builder, Collective, CollectiveKind, Feeds, Mesh, ProcessGroup, Reduce, Shape};
use ft_runtime::{
    backend::{Backend, Probe, Program},
    comm::World,
};

const COLUMNS: usize = 1024;
/// The fastest of this many runs counts, after one that opens the connections.
const RUNS: usize = 5;

pub struct Benchmark<'a> {
    backend: Box<dyn Backend>,
    world: &'a World,
    mesh: Mesh,
    /// The size of the larger of a collective's input and output.
    bytes: usize,
    /// A tiny all-reduce, after which all ranks start together. A message between hosts would not be as
    /// punctual.
    barrier: Program,
}

impl<'a> Benchmark<'a> {
    pub fn new(
        mut backend: Box<dyn Backend>,
        world: &'a World,
        mesh: Mesh,
        bytes: usize,
    ) -> Result<Self> {
        let all = Collective {
            kind: CollectiveKind::AllReduce(Reduce::Sum),
            group: ProcessGroup::all(world.size()),
        };
        let shape = Shape::new(DType::F32, [1, COLUMNS]);
        backend.put_zeros("barrier", &shape)?;
        let barrier = compile(&mut *backend, mesh, all, &shape, ["barrier", "barrier_sum"])?;
        Ok(Self {
            backend,
            world,
            mesh,
            bytes,
            barrier,
        })
    }

    /// Runs a collective on the ranks that take part. Every rank must call it.
    pub fn time(&mut self, collective: Collective, takes_part: bool) -> Result<Timing> {
        let (group, rank) = (collective.group, self.world.rank());
        let shard = (self.bytes / size_of::<f32>() / COLUMNS).div_ceil(group.size);
        let rows = match collective.kind {
            CollectiveKind::AllGather => shard,
            _ => shard * group.size,
        };
        let shape = Shape::new(DType::F32, [rows, COLUMNS]);
        let mut program = None;
        if takes_part {
            let input = Vec::from_iter((0..shape.elements()).map(|index| element(rank, index)));
            let input = Tensor::from_vec(input, (rows, COLUMNS), &Device::Cpu)?;
            self.backend.put("input", input)?;
            let names = ["input", "output"];
            program = Some(compile(
                &mut *self.backend,
                self.mesh,
                collective,
                &shape,
                names,
            )?);
        }

        let mut seconds = Vec::new();
        for _ in 0..=RUNS {
            self.run(self.barrier)?;
            let started = Instant::now();
            program.map_or(Ok(()), |program| self.run(program))?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        let mut sample = None;
        if takes_part {
            let found = self.backend.get("output")?.flatten_all()?.to_vec1()?;
            let fastest = seconds[1..].iter().copied().fold(f64::INFINITY, f64::min);
            sample = Some(Sample {
                bandwidth: collective.bytes_sent(&shape) as f64 / fastest,
                is_correct: is_correct(collective, rank, &found),
            });
        }
        let samples = self.world.all_gather_object(sample)?;
        Ok(Timing {
            collective,
            samples,
        })
    }

    fn run(&mut self, program: Program) -> Result<()> {
        self.backend.run(program, &Feeds::new(), Probe::None)?;
        self.backend.finish()
    }
}

/// A program that writes the collective of one state tensor to another, which it allocates.
fn compile(
    backend: &mut dyn Backend,
    mesh: Mesh,
    collective: Collective,
    shape: &Shape,
    [input, output]: [&str; 2],
) -> Result<Program> {
    let (mut g, result_shape) = (Builder::default(), collective.shape(shape)?);
    backend.put_zeros(output, &result_shape)?;
    g.graph.mesh = mesh;
    let (input, output) = (g.state(input, shape.clone()), g.state(output, result_shape));
    let result = g.collective(collective.kind, collective.group, input);
    g.update(output, result);
    backend.compile(g.finish()?)
}

/// An element of a rank's input. These are whole numbers, so small that f32 sums them exactly over 8,192
/// ranks in any order.
fn element(rank: usize, index: usize) -> f32 {
    (1 + rank % 1009 + index % 1021) as f32
}

/// Whether `found` is a rank's result of a collective on the ranks' [`element`]s.
pub(super) fn is_correct(collective: Collective, rank: usize, found: &[f32]) -> bool {
    let (members, own) = (
        Vec::from_iter(collective.group.members(rank)),
        collective.group.index(rank),
    );
    let (length, shard) = (found.len(), found.len() / members.len());
    let first_sum: f32 = members.iter().map(|&member| element(member, 0)).sum();
    let sum = |index| first_sum + (element(0, index) - element(0, 0)) * members.len() as f32;
    found.iter().enumerate().all(|(index, &found)| {
        let expected = match collective.kind {
            CollectiveKind::AllReduce(_) => sum(index),
            CollectiveKind::ReduceScatter => sum(own * length + index),
            CollectiveKind::AllGather => element(members[index / shard], index % shard),
            CollectiveKind::AllToAll => {
                element(members[index / shard], own * shard + index % shard)
            }
        };
        found == expected
    })
}
