//! Collectives between CPU ranks, on the bytes of tensors. They block, and
//! every byte passes through the coordinator, so they are for debugging and not for speed.
//!
//! Sums are taken in f32 in rank order, so every rank gets the same bits on every run.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use candle_core::DType;
use half::bf16;

use super::World;
use ft_graph::{Collective, CollectiveKind, Reduce};

/// Runs this rank's part of a collective on tensors of type `dtype`. Every rank of the group must call
/// it.
pub fn run_collective(
    world: &World,
    collective: Collective,
    dtype: DType,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let began = Instant::now();
    let ended = exchange(world, collective, dtype, input, output);
    world.add_collective_time(began.elapsed());
    ended
}

fn exchange(
    world: &World,
    collective: Collective,
    dtype: DType,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let members: Vec<usize> = collective.group.members(world.rank()).collect();
    let (size, whole) = (members.len(), input.len());
    let expected = match collective.kind {
        CollectiveKind::AllReduce(_) | CollectiveKind::AllToAll => whole,
        CollectiveKind::AllGather => whole * size,
        CollectiveKind::ReduceScatter => whole / size,
    };
    ensure!(
        output.len() == expected && members.iter().all(|&member| member < world.size()),
        "{collective:?} does not fit its buffers or the job's {} ranks",
        world.size()
    );
    match collective.kind {
        CollectiveKind::AllGather => all_gather_chunks(world, &members, input, output, whole),
        CollectiveKind::AllToAll => {
            send_chunks(world, &members, input, whole / size);
            receive_chunks(world, &members, output, whole / size)
        }
        CollectiveKind::ReduceScatter => {
            let own = reduce_own_chunk(world, &members, Reduce::Sum, dtype, input, expected)?;
            output.copy_from_slice(&own);
            Ok(())
        }
        CollectiveKind::AllReduce(reduction) => {
            let stride = whole.div_ceil(size).next_multiple_of(dtype.size_in_bytes());
            let own = reduce_own_chunk(world, &members, reduction, dtype, input, stride)?;
            all_gather_chunks(world, &members, &own, output, stride)
        }
    }
}

fn all_gather_chunks(
    world: &World,
    members: &[usize],
    own: &[u8],
    output: &mut [u8],
    stride: usize,
) -> Result<()> {
    members
        .iter()
        .for_each(|&member| world.send_tensor(member, own));
    receive_chunks(world, members, output, stride)
}

/// Sends chunk `i` of the input to member `i`.
fn send_chunks(world: &World, members: &[usize], input: &[u8], stride: usize) {
    for (index, &member) in members.iter().enumerate() {
        world.send_tensor(member, &input[part(index, stride, input.len())]);
    }
}

/// Receives chunk `i` of the output from member `i`.
fn receive_chunks(
    world: &World,
    members: &[usize],
    output: &mut [u8],
    stride: usize,
) -> Result<()> {
    for (index, &member) in members.iter().enumerate() {
        let part = part(index, stride, output.len());
        let bytes = receive_exactly(world, member, part.len())?;
        output[part].copy_from_slice(&bytes);
    }
    Ok(())
}

/// Sends chunk `i` of the input to member `i`, and reduces the chunks that this rank receives.
fn reduce_own_chunk(
    world: &World,
    members: &[usize],
    reduction: Reduce,
    dtype: DType,
    input: &[u8],
    stride: usize,
) -> Result<Vec<u8>> {
    send_chunks(world, members, input, stride);
    let own = members.partition_point(|&member| member < world.rank());
    let length = part(own, stride, input.len()).len();
    let parts = (members.iter()).map(|&member| receive_exactly(world, member, length));
    let floats = |a: f32, b: f32| match reduction {
        Reduce::Sum => a + b,
        Reduce::Max if a > b || a.is_nan() => a,
        Reduce::Max => b,
    };
    let integers = match reduction {
        Reduce::Sum => u32::wrapping_add,
        Reduce::Max => u32::max,
    };
    match dtype {
        DType::F32 => fold(parts, |x: f32| x, floats, |x| x),
        DType::BF16 => fold(parts, bf16::to_f32, floats, bf16::from_f32),
        DType::U32 => fold(parts, |x: u32| x, integers, |x| x),
        other => bail!("{other:?} cannot be reduced between ranks"),
    }
}

fn receive_exactly(world: &World, member: usize, length: usize) -> Result<Vec<u8>> {
    let bytes = world.receive(member)?;
    ensure!(
        bytes.len() == length,
        "rank {member} is out of step: it sent {} bytes where {length} were due",
        bytes.len()
    );
    Ok(bytes)
}

/// The range of chunk `index` in a buffer that is cut every `stride` bytes. The last chunks may be short or
/// empty.
fn part(index: usize, stride: usize, length: usize) -> std::ops::Range<usize> {
    (index * stride).min(length)..((index + 1) * stride).min(length)
}

fn fold<T: Pod, Wide: Copy>(
    parts: impl Iterator<Item = Result<Vec<u8>>>,
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    narrow: impl Fn(Wide) -> T,
) -> Result<Vec<u8>> {
    let mut totals: Vec<Wide> = Vec::new();
    for part in parts {
        let part = part?;
        let numbers = (part.chunks_exact(size_of::<T>()))
            .map(|bytes| widen(bytemuck::pod_read_unaligned(bytes)));
        if totals.is_empty() {
            totals.extend(numbers);
        } else {
            (totals.iter_mut().zip(numbers)).for_each(|(total, x)| *total = combine(*total, x));
        }
    }
    let totals: Vec<T> = totals.into_iter().map(narrow).collect();
    Ok(bytemuck::cast_slice(&totals).to_vec())
}
