//! Every mesh and backend samples the same completions, and learns the same from them.

use super::{EVALUATES, sandbox};
use crate::resuming::{resumes, rewind, train};
use crate::support::{Metrics, Sandbox, tests_every_mesh};

/// Asserts that two runs have the same metrics, up to rounding.
#[track_caller]
fn assert_alike(sandbox: &Sandbox, found: &str, expected: &str) {
    const TIMED: [&str; 4] = [
        "step_time",
        "tokens_per_second",
        "peak_memory",
        "collective_wait",
    ];
    let [ours, theirs] = [found, expected].map(|run| {
        let Metrics { train, eval } = Metrics::read(sandbox.path(run));
        assert!(train.iter().any(|row| row["grad_norm"] != 0.0));
        [train, eval].concat()
    });
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(&theirs) {
        for (key, value) in theirs.as_object().unwrap() {
            let gap = ours[key].as_f64().map(|it| it - value.as_f64().unwrap());
            let is_close = gap.is_some_and(|gap| gap.abs() < 1e-4);
            assert!(
                is_close || TIMED.contains(&key.as_str()),
                "{key} of {found}: {ours} and {theirs}"
            );
        }
    }
}

/// Trains on one device and then on each mesh, given by its replicas and its flags.
fn assert_meshes_alike(sandbox: &Sandbox, settings: &str, meshes: &[(usize, &str)]) {
    train(sandbox, "alone", settings).succeeds();
    for (run, (replicas, mesh)) in meshes.iter().enumerate() {
        let (train_batch, eval_batch) = (4 / replicas, 8 / replicas);
        let settings = format!(
            "{settings} {mesh} per_device_train_batch_size={train_batch} \
             per_device_eval_batch_size={eval_batch}"
        );
        let output = format!("mesh{run}");
        train(sandbox, &output, &settings).succeeds();
        assert_alike(sandbox, &output, "alone");
    }
}

#[test]
fn every_axis_of_the_mesh_gives_the_run_of_one_device() {
    let mut meshes = vec![
        (2, "--devices 2"),
        (2, "--devices 4 fsdp_parallelism=2 tensor_parallelism=2"),
        (1, "--devices 2 context_parallelism=2"),
    ];
    if tests_every_mesh() {
        meshes.push((
            4,
            "--devices 4 fsdp_parallelism=2 reshard_after_forward=false",
        ));
        meshes.push((1, "--devices 4 context_parallelism=2 tensor_parallelism=2"));
    }
    let settings = format!("{EVALUATES} max_steps=4 use_peft=false learning_rate=1e-3");
    assert_meshes_alike(&sandbox(9), &settings, &meshes);
}

#[test]
fn replicas_share_the_completions_of_a_single_prompt() {
    let settings = "trainer=rloo gradient_accumulation_steps=1 steps_per_generation=1 max_steps=6";
    assert_meshes_alike(&sandbox(3), settings, &[(4, "--devices 4")]);
}

#[test]
fn prompts_with_images_train_alike_on_two_ranks() {
    // At this temperature any token is as likely as another, an image's placeholder too.
    let settings = "model_name_or_path=gemma3 dataset_name=data/picture_chats max_steps=2 \
        temperature=50 max_completion_length=40 steps_per_generation=2 num_iterations=1 \
        reward_funcs=regex_match(pattern='[a-m]$')";
    assert_meshes_alike(&sandbox(0), settings, &[(2, "--devices 2")]);
}

#[test]
fn a_generation_batch_is_resumed_on_another_number_of_ranks() {
    let sandbox = sandbox(6);
    let settings = "max_steps=4 save_steps=1 per_device_train_batch_size=2";
    train(&sandbox, "two", &format!("{settings} --devices 2")).succeeds();
    for (devices, step) in [(1, 1), (3, 2)] {
        let output = format!("on{devices}");
        rewind(&sandbox, "two", &output, step);
        resumes(
            &sandbox,
            &output,
            &format!("{settings} --devices {devices}"),
            step,
        );
        assert_alike(&sandbox, "two", &output);
    }
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs XLA's CPU plugin"]
fn xla_gives_the_run_of_the_cpu_backend() {
    let mut sandbox = sandbox(3);
    sandbox
        .variables
        .push(("XLA_FLAGS", crate::support::QUICK_TO_COMPILE));
    let mesh = "backend=pjrt compile_cache_dir=compiled --devices 2 fsdp_parallelism=2";
    assert_meshes_alike(&sandbox, "max_steps=4", &[(2, mesh)]);
}
