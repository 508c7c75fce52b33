//! Lowers a graph to StableHLO.
//!
//! XLA's compile time grows quickly with a program's length, so repeating layers become one loop over
//! stacked weights, as with `jax.lax.scan`. Each rank is a partition: the graph is already sharded, and
//! XLA adds no collectives of its own.

mod attention;
mod bundle;
mod function;
mod gated_delta_rule;
mod in_place;
mod linear_cross_entropy;
mod lowering;
mod ops;
mod primitives;
mod sample;
mod scan;
mod segment;
mod spmd;
mod target;

use anyhow::Result;

pub use bundle::StateBundle;
use ft_graph::{Graph, Op, Primitive};
use function::HloFunction;
pub use function::buffer_shape;
use lowering::HloLowering;
pub use target::XlaTarget;

/// A graph as StableHLO. Its arguments are the graph's feeds, then its state bundles. Its results are the
/// graph's outputs, then the bundles that it updates, each of which reuses its argument's buffer.
pub struct HloModule {
    pub text: String,
    /// The state arguments, each with whether the program updates it.
    pub bundles: Vec<(StateBundle, bool)>,
    /// How many ranks must launch the program together: one, unless it has collectives or reads its rank.
    pub partitions: usize,
}

impl HloModule {
    pub fn new(graph: &Graph, target: XlaTarget) -> Result<Self> {
        graph.verify()?;
        let graph = &ops::attributes_as_data(graph.clone());
        let is_shared = |op: &Op| {
            matches!(
                op,
                Op::Primitive(Primitive::Collective(_) | Primitive::Rank)
            )
        };
        let partitions = match graph.nodes.iter().any(|node| is_shared(&node.op)) {
            true => graph.mesh.ranks(),
            false => 1,
        };
        let segments = segment::segments(graph);
        let mut lowering = HloLowering::new(graph, HloFunction::new(target, partitions));
        scan::lower_in_loops(&mut lowering, &segments, segment::MAX_PERIOD)?;
        let (text, bundles) = lowering.finish();
        Ok(Self {
            text,
            bundles,
            partitions,
        })
    }
}
