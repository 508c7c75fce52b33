//! Writes a function's module in the form that JAX's `shard_map` gives it, since that is the form on which
//! XLA's TPU compiler is tested: one replica, a partition for each rank, and a body that XLA does not
//! partition further.

use anyhow::Result;
use candle_core::DType;

use super::function::{HloFunction, Ssa, list};
use ft_graph::{Collective, CollectiveKind, Reduce, Shape};

/// A channel tells XLA that a collective is between partitions. JAX gives every collective this one.
const CHANNEL: &str = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>";

/// The text of a module whose main function is `f`. Each argument comes with the index of the result, if
/// any, to which its buffer is donated.
pub fn module(mut f: HloFunction, arguments: &[(Ssa, Option<usize>)], results: &[Ssa]) -> String {
    let results = Vec::from_iter(results.iter().map(|&result| f.as_buffer(result)));
    let local = Vec::from_iter(arguments.iter().map(|&(argument, _)| argument));
    let (partitions, mut body) = (f.ranks, f.take_ops());
    let (mut inputs, mut outputs, mut mesh) = (local, results, String::new());
    if partitions > 1 {
        (inputs, outputs) = manual_computation(&mut f, &inputs, &body, &outputs);
        body = f.take_ops();
        mesh = format!("sdy.mesh @mesh = <[\"ranks\"={partitions}]>\n");
    }

    let typed = |value: Ssa, donated_to: Option<usize>| {
        let sharding = (partitions > 1).then(|| sharding(&f, value));
        let attributes = [
            sharding.map(|sharding| format!("sdy.sharding = #sdy.sharding{sharding}")),
            donated_to.map(|result| format!("tf.aliasing_output = {result} : i32")),
        ];
        let attributes = list(attributes.into_iter().flatten());
        format!("{} {{{attributes}}}", f.types(&[value]))
    };
    let parameters = list(
        (inputs.iter().zip(arguments))
            .map(|(&input, &(_, donated_to))| format!("{input}: {}", typed(input, donated_to))),
    );
    let returned = list(outputs.iter().map(|&output| typed(output, None)));
    let (types, outputs) = (f.types(&outputs), list(&outputs));
    format!(
        "module @ft attributes {{mhlo.num_partitions = {partitions} : i32, mhlo.num_replicas = 1 : i32}} {{\n\
         {mesh}func.func public @main({parameters}) -> ({returned}) {{\n\
         {body}\"func.return\"({outputs}) : ({types}) -> ()\n}}\n}}\n"
    )
}

/// Appends an op in which each rank runs `body` on its own `inputs`. Returns the op's operands and results,
/// which are the ranks' arrays concatenated along the first axis.
///
/// No array is declared as replicated, since XLA could then replace its all-reduce by a multiplication.
fn manual_computation(
    f: &mut HloFunction,
    inputs: &[Ssa],
    body: &str,
    outputs: &[Ssa],
) -> (Vec<Ssa>, Vec<Ssa>) {
    let global = |f: &HloFunction, local: Ssa| {
        let mut shape = f.shape(local);
        shape.dims[0] *= f.ranks;
        shape
    };
    let operands = Vec::from_iter(inputs.iter().map(|&input| f.declare(global(f, input))));
    let shapes = Vec::from_iter(outputs.iter().map(|&output| global(f, output)));
    let [ins, outs] = [inputs, outputs].map(|all| list(all.iter().map(|&x| sharding(f, x))));
    let details = format!(
        "({}) {{in_shardings = #sdy.sharding_per_value<[{ins}]>, \
         out_shardings = #sdy.sharding_per_value<[{outs}]>, \
         manual_axes = #sdy<manual_axes{{\"ranks\"}}>}}",
        f.region_text(inputs, body, "sdy.return", outputs)
    );
    let results = f.emit("sdy.manual_computation", &operands, &details, shapes);
    (operands, results)
}

fn sharding(f: &HloFunction, value: Ssa) -> String {
    let others = ", {}".repeat(f.shape(value).dims.len() - 1);
    format!("<@mesh, [{{\"ranks\"}}{others}]>")
}

/// Appends a collective that gathers, scatters or exchanges along this axis.
pub fn collective(
    f: &mut HloFunction,
    Collective { kind, group }: Collective,
    axis: usize,
    x: &[Ssa],
    shape: Shape,
) -> Result<Ssa> {
    let firsts = (0..f.ranks).filter(|&rank| group.index(rank) == 0);
    let members = list(firsts.map(|first| format!("[{}]", list(group.members(first)))));
    let (count, size) = (f.ranks / group.size, group.size);
    let groups =
        format!("{CHANNEL}, replica_groups = dense<[{members}]> : tensor<{count}x{size}xi64>");
    let global = format!("{groups}, use_global_device_ids");
    let (name, details) = match kind {
        CollectiveKind::AllGather => (
            "all_gather",
            format!("{{all_gather_dim = {axis} : i64, {global}}}"),
        ),
        CollectiveKind::AllReduce(reduce) => {
            let combiner = f.combiner(Some(reduce), shape.dtype)?;
            ("all_reduce", format!("({combiner}) {{{global}}}"))
        }
        CollectiveKind::ReduceScatter => {
            let sum = f.combiner(Some(Reduce::Sum), shape.dtype)?;
            (
                "reduce_scatter",
                format!("({sum}) {{scatter_dimension = {axis} : i64, {global}}}"),
            )
        }
        // This op has no `use_global_device_ids`. With a channel, its groups list partitions.
        CollectiveKind::AllToAll => (
            "all_to_all",
            format!(
                "{{split_dimension = {axis} : i64, concat_dimension = {axis} : i64, \
                 split_count = {size} : i64, {groups}}}"
            ),
        ),
    };
    let Some(chain) = f.chain else {
        return Ok(f.op(name, x, &details, shape));
    };
    let zero = f.convert(chain, shape.dtype);
    let zeros = f.broadcast(zero, &f.shape(x[0]).dims);
    let input = f.elementwise("add", &[x[0], zeros]);
    let output = f.op(name, &[input], &details, shape);
    f.chain = Some(zero_after(f, output));
    Ok(output)
}

/// An f32 zero that XLA cannot compute before `x`.
fn zero_after(f: &mut HloFunction, x: Ssa) -> Ssa {
    let (flat, start) = (f.reshape(x, &[f.shape(x).elements()]), f.index(0));
    let first = f.row(flat, start);
    let first = f.convert(first, DType::F32);
    let never = f.compare("LT", &[first, first]);
    f.op("convert", &[never], "", Shape::scalar())
}
