//! AdamW with its moments in 8 bits, which take a quarter of the memory.
//!
//! Each rank quantises its own shard, so the scales depend on the mesh. They are stored with the
//! dimensions `[tensor-parallel partitions, FSDP shards, blocks]`, from which that mesh can be told.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};

use super::{Optimizer, SavedState, StateSlot, adamw::for_parameter};
use crate::nn::{Parameter, ParameterRole};
use ft_graph::{
    Builder, Mesh, Partition, Shape, Sharding, Value,
    ops::{AdamW8bit, Blockwise, StepOperands},
};

/// As with bitsandbytes in transformers, small tensors and embeddings keep f32 moments. A rare
/// token's moments are far smaller than those of its block.
fn is_quantized(parameter: &Parameter) -> bool {
    parameter.shape.elements() >= 4096
        && !matches!(
            parameter.role,
            ParameterRole::Embedding | ParameterRole::TokenRows
        )
}

/// How the scales are sharded, given how the codes are.
fn scales_sharding(codes: &Sharding) -> Sharding {
    let count = codes.partition.map_or(1, |partition| partition.count);
    let blocks = codes.local().elements().div_ceil(AdamW8bit::BLOCK);
    Sharding {
        whole: Shape::new(DType::F32, [count, codes.shards(), blocks]),
        partition: (count > 1).then_some(Partition::new(0, count, count)),
        ..*codes
    }
}

impl Optimizer for AdamW8bit {
    fn slots(&self, parameter: &Parameter, mesh: Mesh) -> Vec<StateSlot> {
        let moments = self.0.slots(parameter, mesh);
        if !is_quantized(parameter) {
            return moments;
        }
        let quantized = |StateSlot {
                             name,
                             mut sharding,
                             initial,
                         }| {
            sharding.whole.dtype = DType::U8;
            let scales = StateSlot {
                name: format!("{name}.scales"),
                sharding: scales_sharding(&sharding),
                initial,
            };
            [
                StateSlot {
                    name: format!("{name}.codes"),
                    sharding,
                    initial,
                },
                scales,
            ]
        };
        moments.into_iter().flat_map(quantized).collect()
    }

    fn scalars(&self, step: usize, learning_rate: f64) -> Vec<f32> {
        self.0.scalars(step, learning_rate)
    }

    fn update(
        &self,
        g: &mut Builder,
        parameter: &Parameter,
        operands: StepOperands<Value>,
    ) -> Vec<Value> {
        match is_quantized(parameter) {
            true => g.apply_all(Self(for_parameter(self.0, parameter)), &operands.to_vec()),
            false => self.0.update(g, parameter, operands),
        }
    }

    fn restore(
        &self,
        parameter: &Parameter,
        mesh: Mesh,
        rank: usize,
        saved: &dyn SavedState,
    ) -> Result<Vec<Tensor>> {
        if !is_quantized(parameter) {
            return self.0.restore(parameter, mesh, rank, saved);
        }
        let (slots, mut tensors) = (self.slots(parameter, mesh), Vec::new());
        for (index, (layout, [codes, scales])) in Self::MOMENTS
            .into_iter()
            .zip(slots.as_chunks().0)
            .enumerate()
        {
            let (stored, block_scales) = if saved.dims(&scales.name)? == scales.sharding.whole.dims
            {
                let [codes, scales] =
                    [codes, scales].map(|slot| saved.shard(&slot.name, &slot.sharding, rank));
                (codes?.flatten_all()?.to_vec1()?, scales?)
            } else {
                let whole = whole_moment(parameter, layout, [codes, scales], saved)?;
                let values = parameter
                    .sharding(mesh)
                    .cut(rank, &whole)?
                    .flatten_all()?
                    .to_vec1()?;
                let (mut stored, mut block_scales) = (
                    vec![0; values.len()],
                    vec![0.0; values.len().div_ceil(layout.block)],
                );
                layout.quantize(&values, &mut stored, &mut block_scales);
                (
                    stored,
                    Tensor::from_vec(block_scales, scales.sharding.local().dims, &Device::Cpu)?,
                )
            };
            // A checkpoint leaves out the shard's padding, and the second moment never has the code of zero.
            let least = index as u8;
            let mut padded = vec![layout.codebook.encoder()(0.0).max(least); stored.len()];
            for segment in codes.sharding.segments(rank) {
                (segment.at..segment.at + segment.whole.len())
                    .for_each(|at| padded[at] = stored[at].max(least));
            }
            tensors.extend([
                Tensor::from_vec(padded, codes.sharding.local().dims, &Device::Cpu)?,
                block_scales,
            ]);
        }
        Ok(tensors)
    }
}

/// Dequantises a moment that another mesh saved.
fn whole_moment(
    parameter: &Parameter,
    layout: Blockwise,
    [codes, scales]: [&StateSlot; 2],
    saved: &dyn SavedState,
) -> Result<Tensor> {
    let &[tensor @ (1..), fsdp @ (1..), _] = saved.dims(&scales.name)? else {
        bail!("{} has the wrong shape", scales.name);
    };
    let mesh = Mesh {
        data: 1,
        fsdp,
        tensor,
        ..Mesh::ALONE
    };
    let sharding = Sharding {
        whole: codes.sharding.whole.clone(),
        ..parameter.sharding(mesh)
    };
    let mut whole = vec![0.0; sharding.whole.elements()];
    for rank in 0..mesh.ranks() {
        let codes = saved
            .shard(&codes.name, &sharding, rank)?
            .flatten_all()?
            .to_vec1()?;
        let scales = saved
            .shard(&scales.name, &scales_sharding(&sharding), rank)?
            .flatten_all()?
            .to_vec1()?;
        for segment in sharding.segments(rank) {
            layout.dequantize(&codes, &scales, segment.at, &mut whole[segment.whole]);
        }
    }
    Ok(Tensor::new(whole, &Device::Cpu)?)
}
