use super::{adapter, fixture, learner};
use crate::engine::flops::Flops;

#[test]
fn full_tuning_takes_six_operations_for_each_weight_and_token() {
    let flops = Flops::of(&learner(fixture("gemma2"), &[]).engine.model).unwrap();
    // The fixture has two layers of width 28, 4 query heads and 2 KV heads of size 10, and an MLP of 43.
    let weights = 2 * (2 * 28 * 40 + 2 * 28 * 20 + 3 * 28 * 43);
    // Attention over 20 tokens is causal, with a sliding window of 7 in the first layer.
    let pairs = (1..=20).map(|seen| seen + seen.min(7)).sum::<u32>();
    let example = 6 * weights * 20 + 12 * 40 * pairs;
    assert_eq!(
        flops.total([(21, 3)], 5),
        f64::from(3 * example + 6 * 28 * 331 * 5)
    );
}

#[test]
fn frozen_weights_have_no_gradient_to_count() {
    let flops = Flops::of(&learner(adapter("llama_lora", 0.0), &[]).engine.model).unwrap();
    assert_eq!(flops.total([], 1), f64::from(4 * 30 * 331));
}

#[test]
fn a_recurrent_layer_costs_the_same_for_each_token() {
    let flops = Flops::of(&learner(fixture("qwen3_5_text"), &[]).engine.model).unwrap();
    // The width is 21. Two layers have 2 key heads of 7 and 6 value heads of 5, and so 58 channels
    // of 4 taps. The third has 4 gated query heads and 2 KV heads of 20. Each has an MLP of 25.
    let recurrent = 21 * (58 + 2 * 30 + 2 * 6) + 58 * 4 + 3 * 6 * 7 * 5;
    let weights = 2 * recurrent + 21 * (3 * 80 + 2 * 40) + 3 * 3 * 21 * 25;
    let example = 6 * weights * 20 + 12 * 80 * (1..=20).sum::<u32>();
    assert_eq!(flops.total([(21, 1)], 0), f64::from(example));
}
