//! The trial of the divergence between two LM heads.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::trial::Trial;
use ft_graph::ops::LinearDivergence;

pub fn linear_divergence(t: &mut Trial) -> Result<()> {
    let (most_rows, largest) = t.pick(&[(40, 1500), (40, 30), (300, 300)]);
    let (rows, vocabulary) = (t.size(1..=most_rows), t.size(1..=largest));
    let head = |t: &mut Trial| {
        let (width, stored) = (t.size(2..=70), t.weight_dtype());
        let (padding, reach) = (t.pick(&[0, 0, 21]), t.pick(&[0.2, 0.7]));
        let weight = t.uniform(stored, &[vocabulary + padding, width], -reach..=reach)?;
        anyhow::Ok([t.activations(rows, width)?, weight])
    };
    let ([hidden, weight], [teacher_hidden, teacher_weight]) = (head(t)?, head(t)?);
    let skipped = t.pick(&[0.0, 0.3, 0.9]);
    let mask = Vec::from_iter((0..rows).map(|_| f32::from(!t.chance(skipped))));
    let mask = t.input(Tensor::from_vec(mask, (rows, 1), &Device::Cpu)?);
    let op = LinearDivergence {
        beta: t.in_turn(&[0.3, 1.0, 0.0, 0.5, 0.99]),
        temperature: t.pick(&[1.0, 0.7, 2.0]),
        soft_caps: [(); 2].map(|()| t.pick(&[None, Some(3.0), Some(30.0)])),
        vocabulary,
    };
    let inputs = [hidden, weight, mask, teacher_hidden, teacher_weight];
    let outputs = t.g.apply_all(op, &inputs);
    match t.g.dtype(weight) {
        DType::F32 => t.compare(&outputs, &[hidden, weight]),
        _ => t.compare(&outputs, &[hidden]),
    }
}
