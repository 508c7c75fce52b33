//! Models that read images of any size.

use std::{collections::BTreeSet, iter::repeat_n};

use super::vision::{IMAGE, assert_learnt_alike_alone, assert_trains_as_it_predicts, noise_of};
use super::*;
use crate::{engine::micro_batch::BatchShape, generate};
use ft_runtime::backend::Buckets;

/// The side of the square of pixels that the fixtures turn into a token.
const CELL: usize = 4;

/// Three tokens of text before each image and after the last. `grids` has each image's rows and
/// columns of tokens.
fn chat(line: u64, grids: &[[usize; 2]]) -> Example {
    let text = |at: usize| (at..at + 3).map(move |at| 10 + (at as u32 * 7 + line as u32) % 300);
    let (mut ids, mut images) = (Vec::from_iter(text(0)), Vec::new());
    for &[rows, columns] in grids {
        let tokens = ids.len()..ids.len() + rows * columns;
        let seed = line * 999 + tokens.start as u64;
        images.push(noise_of(
            seed,
            [rows * CELL, columns * CELL],
            tokens.clone(),
        ));
        ids.extend(repeat_n(IMAGE, tokens.len()).chain(text(tokens.end)));
    }
    Example {
        loss_mask: ids.iter().map(|&id| id != IMAGE).collect(),
        images,
        ..example(line, ids)
    }
}

#[test]
fn images_of_any_size_are_learnt_alike_alone_and_together() {
    let any: [&[[usize; 2]]; 4] = [&[[3, 5]], &[], &[[1, 1], [4, 2]], &[[1, 3]]];
    let square: [&[[usize; 2]]; 3] = [&[[2, 2], [1, 1]], &[], &[[1, 1]]];
    for (case, grids) in [
        ("qwen2_5_vl_lora", &any[..]),
        ("qwen3_vl_lora", &any),
        ("qwen3_5_lora", &any),
        ("idefics3_lora", &square),
    ] {
        let examples = (1..).zip(grids).map(|(line, grids)| chat(line, grids));
        assert_learnt_alike_alone(case, &Vec::from_iter(examples));
    }
}

#[test]
fn a_prefill_chunk_may_end_within_an_image() {
    let lengthen = |json: &mut Value| json["text_config"]["max_position_embeddings"] = 4096.into();
    let mut learner = learner(edited("qwen3_vl", "config.json", lengthen), &[]);
    // The last image holds token 512, and the last chunk has fewer tokens than that image.
    let example = chat(1, &[[10, 9], [9, 10], [9, 9], [8, 9], [9, 11], [11, 7]]);
    assert!(example.images[5].tokens.contains(&512));
    assert_trains_as_it_predicts(&mut learner, &example);
}

#[test]
fn images_of_many_sizes_need_few_programs() {
    let mut model = learner(fixture("qwen3_vl"), &[]).engine.model;
    for (buckets, most) in [
        (Buckets::FINE, 32),
        (Buckets::COARSE, 16),
        (Buckets::POWERS_OF_TWO, 21),
    ] {
        model.buckets = buckets;
        let budget = BatchShape::new(1000, 999);
        let bucket = |given| {
            BatchShape::new(1000, given)
                .bucket(&model, budget)
                .image_tokens
        };
        assert!((1..1000).all(|given| bucket(given) >= given) && bucket(0) == 0);
        assert!(BTreeSet::from_iter((1..1000).map(bucket)).len() <= most);
    }
}

#[test]
fn an_image_that_its_placeholders_do_not_match_is_refused() {
    let mut example = chat(1, &[[2, 3]]);
    example.images[0] = noise_of(0, [2 * CELL, 2 * CELL], 3..9);
    let mut engine = learner(fixture("qwen3_vl"), &[]).engine;
    let error = generate::logits(&mut engine, example.prompt(12)).unwrap_err();
    assert!(
        error.to_string().contains("8 by 8 pixels as 6 tokens"),
        "{error}"
    );
}
