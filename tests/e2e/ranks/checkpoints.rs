//! Every rank writes and reads its own part of a checkpoint.

use std::fs;

use serde_json::json;

use super::{F32, Node, ONE_THREAD, assert_alike};
use crate::export::draw_weights;
use crate::resuming::{
    assert_same, checkpoints, command, resumes, rewind, sandbox, signal, train, with_file_limit,
};
use crate::support::{Sandbox, read_json, run};
use crate::vision::tensors;

const FULL: &str = "use_peft=false max_steps=3 save_steps=1 report_to=none";

/// A checkpoint's format and its files of tensors, which must be all that its folders hold.
fn tensor_files(sandbox: &Sandbox, checkpoint: &str) -> (u64, Vec<String>) {
    let manifest = read_json(sandbox.path(checkpoint).join("checkpoint.json"));
    let listed = Vec::from_iter(manifest["files"].as_object().unwrap().keys().cloned());
    for entry in sandbox.path(checkpoint).read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(
            listed.contains(&name) || ["optimizer", "checkpoint.json"].contains(&&*name),
            "{name}"
        );
    }
    let files = listed
        .into_iter()
        .filter(|name| name.ends_with(".safetensors"));
    (manifest["format"].as_u64().unwrap(), files.collect())
}

#[test]
fn ranks_write_a_models_files_between_them_and_it_loads_as_any_model() {
    let sandbox = sandbox();
    let mut config = read_json(sandbox.path("llama/config.json"));
    // Each of the MLP's matrices is large enough for a file of its own, and no rank count divides it.
    (config["intermediate_size"], config["num_hidden_layers"]) = (json!(140_001), json!(1));
    draw_weights(&sandbox.path("llama"), &config);
    sandbox.write("rows.jsonl", "{\"input_ids\": [20, 21, 22]}\n");
    let settings = format!(
        "{F32} use_peft=false max_steps=1 --devices 4 fsdp_parallelism=2 tensor_parallelism=2"
    );
    train(&sandbox, "run", &settings).succeeds();

    let (format, files) = tensor_files(&sandbox, "run/checkpoint-1");
    let (weights, optimizer): (Vec<_>, Vec<_>) =
        files.iter().partition(|it| it.starts_with("model-"));
    assert!(format == 2 && weights.len() >= 3, "{files:?}");
    let by_rank = (0..4).map(|rank| format!("optimizer/rank-0000{rank}.safetensors"));
    assert!(by_rank.eq(optimizer.into_iter().cloned()), "{files:?}");

    // The leader gathered the result from the ranks, which is another way to the same tensors.
    let result = tensors(sandbox.path("run/model.safetensors"));
    let mut joined = 0;
    for file in weights {
        let saved = tensors(sandbox.path("run/checkpoint-1").join(file));
        assert!(saved.iter().all(|(name, values)| result[name] == *values));
        joined += saved.len();
    }
    assert_eq!(joined, result.len());
    sandbox
        .ft(["generate", "run/checkpoint-1", "the", "--max-new-tokens=1"])
        .succeeds();
}

#[test]
fn a_ranks_damaged_file_falls_back_to_the_previous_checkpoint_bit_for_bit() {
    let (sandbox, settings) = (sandbox(), format!("{FULL} --devices 2 fsdp_parallelism=2"));
    train(&sandbox, "whole", &settings).succeeds();
    let (_, files) = tensor_files(&sandbox, "whole/checkpoint-2");
    assert_eq!(files.len(), 3);
    // The ranks take turns to verify the files, so each of them finds some of this damage.
    for (number, file) in files.iter().enumerate() {
        let output = format!("run{number}");
        rewind(&sandbox, "whole", &output, 2);
        let path = sandbox.path(&output).join("checkpoint-2").join(file);
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        match number {
            2 => fs::remove_file(path).unwrap(),
            _ => fs::write(path, bytes).unwrap(),
        }
        let log = resumes(&sandbox, &output, &settings, 1);
        assert!(
            log.contains("checkpoint-2 is damaged") && log.contains(file),
            "{log}"
        );
        assert_same(&sandbox, &output, "whole");
    }
}

#[test]
fn a_rank_that_cannot_write_leaves_the_last_checkpoint_for_any_mesh() {
    let (sandbox, alone) = (sandbox(), format!("{F32} {FULL} save_total_limit=1"));
    let settings = format!("{alone} --devices 2 tensor_parallelism=2");
    train(&sandbox, "whole", &format!("{settings} save_total_limit=3")).succeeds();
    rewind(&sandbox, "whole", "run", 1);
    let weights = sandbox.path("whole/model.safetensors").metadata().unwrap();
    // The limit admits a rank's shards of the weights, and not the file that they are joined into.
    with_file_limit(&sandbox, "run", &settings, weights.len() * 9 / 10)
        .fails_with(&["cannot save run/checkpoint-2", "too large"]);
    assert_eq!(checkpoints(&sandbox.path("run")), [1]);

    let log = run(command(&sandbox, "run", &alone).envs([ONE_THREAD]))
        .succeeds()
        .stderr;
    assert!(log.contains("Resuming from run/checkpoint-1"), "{log}");
    assert_alike(&sandbox, "run", "whole");
    // One process writes what earlier releases read.
    assert_eq!(tensor_files(&sandbox, "run/checkpoint-3").0, 1);
}

#[test]
fn a_rank_that_is_killed_during_a_save_loses_nothing() {
    let (sandbox, settings) = (sandbox(), format!("{FULL} max_steps=24 --devices 2"));
    train(&sandbox, "whole", &format!("{settings} save_strategy=no")).succeeds();
    let (mut node, run) = (
        Node::start(&sandbox, "node", command(&sandbox, "run", &settings)),
        sandbox.path("run"),
    );
    node.running
        .until(|| run.join("checkpoint-1/checkpoint.json").exists());
    let rank = node.ranks()[1];
    node.running.until(|| {
        let newest = checkpoints(&run).pop().unwrap();
        !run.join(format!("checkpoint-{newest}/checkpoint.json"))
            .exists()
    });
    signal(rank, "KILL");
    node.ends(1, &["rank 1"]);

    let log = train(&sandbox, "run", &settings).succeeds().stderr;
    assert!(log.contains("Resuming from"), "{log}");
    assert_same(&sandbox, "run", "whole");
    for step in 1..=24 {
        assert_eq!(
            tensor_files(&sandbox, &format!("run/checkpoint-{step}"))
                .1
                .len(),
            3
        );
    }
}
