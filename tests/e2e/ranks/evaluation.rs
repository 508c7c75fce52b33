//! Evaluation and generation divide their rows among the ranks, and a run reports how it used them.

use serde_json::Value;

use super::{Node, as_node, free_address};
use crate::resuming::{sandbox, train};
use crate::support::{Metrics, Sandbox, column, read_json, read_text, run};

const SAMPLED: &str = "eval --json --overwrite --predictions answers.jsonl bf16=false \
    sample_max_new_tokens=3 sample_temperature=1 sample_prompts=[the,otter,a]";

/// The results that `ft eval` printed, with the loss apart, and its predictions.
fn results(sandbox: &Sandbox, printed: &str) -> (f64, Value, String) {
    let mut json: Value = serde_json::from_str(printed).unwrap();
    json["eval_perplexity"].take();
    let loss = json["eval_loss"].take().as_f64().unwrap();
    (loss, json, read_text(sandbox.path("answers.jsonl")))
}

/// Asserts that `ft eval` gives on each mesh what it gives in one CPU process.
#[track_caller]
fn assert_meshes_agree(sandbox: &Sandbox, model: &str, data: &str, meshes: &[&str]) {
    let evaluate = |mesh: &str| {
        let line = format!("{SAMPLED} model_name_or_path={model} dataset_name=data/{data} {mesh}");
        let mut command = sandbox.command();
        command.args(line.split_whitespace());
        let printed = run(command.env("XLA_FLAGS", crate::support::QUICK_TO_COMPILE)).succeeds();
        assert_eq!(printed.stderr.contains("devices as"), !mesh.is_empty());
        results(sandbox, &printed.stdout)
    };
    let (loss, json, answers) = evaluate("");
    assert!(answers.lines().count() > 2 && json["samples"][1]["text"].is_string());
    for mesh in meshes {
        let found = evaluate(mesh);
        assert!((found.0 - loss).abs() < 1e-4, "{model} {mesh}");
        assert_eq!((&found.1, &found.2), (&json, &answers), "{model} {mesh}");
    }
}

#[test]
fn every_mesh_gives_the_loss_answers_and_samples_of_one_process() {
    let sandbox = Sandbox::offline().with_models();
    let meshes = [
        "--devices 3",
        "--devices 4 fsdp_parallelism=2 tensor_parallelism=2",
        "--devices 4 context_parallelism=2",
    ];
    assert_meshes_agree(&sandbox, "llama", "completion", &meshes);
    // A recurrent model, on a mesh that gives way to FSDP since it does not fit the devices.
    assert_meshes_agree(
        &sandbox,
        "qwen3_5_text",
        "completion",
        &["--devices 2 fsdp_parallelism=8"],
    );
    // Some ranks prefill images while others decode, or have no prompt at all.
    assert_meshes_agree(
        &sandbox,
        "gemma3",
        "picture_chats",
        &["--devices 5 fsdp_parallelism=-1"],
    );
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs XLA's CPU plugin at PJRT_LIBRARY_PATH"]
fn xla_devices_answer_different_prompts_in_one_program() {
    let mesh = "--devices 4 fsdp_parallelism=2 backend=pjrt compile_cache_dir=compiled";
    assert_meshes_agree(
        &Sandbox::offline().with_models(),
        "llama",
        "completion",
        &[mesh],
    );
}

#[test]
fn all_ranks_grow_their_caches_when_one_rank_outgrows_its_own() {
    let sandbox = Sandbox::offline().with_models();
    let mut config = read_json(sandbox.path("llama/config.json"));
    config["max_position_embeddings"] = 2048.into();
    sandbox.write("llama/config.json", config.to_string());
    // Slots start with room for 1,024 tokens, and only the second prompt's sample needs more.
    let long = "~".repeat(490);
    let data = format!(
        "completion --no-answers sample_temperature=0 sample_max_new_tokens=560 sample_prompts=[the,{long}]"
    );
    let line = format!("eval --json bf16=false model_name_or_path=llama dataset_name=data/{data}");
    let [alone, ranks] = ["", "--devices 2 fsdp_parallelism=2"].map(|mesh| {
        let printed = sandbox
            .ft(format!("{line} {mesh}").split_whitespace())
            .succeeds();
        serde_json::from_str::<Value>(&printed.stdout).unwrap()["samples"].take()
    });
    assert!(
        alone[1]["text"].as_str().unwrap().chars().count() >= 560,
        "{alone}"
    );
    assert_eq!(ranks, alone);
}

#[test]
fn nodes_evaluate_together_only_if_a_launcher_starts_each() {
    let sandbox = Sandbox::offline().with_models();
    let line = format!("{SAMPLED} model_name_or_path=llama dataset_name=data/completion");
    let command = || {
        let mut command = sandbox.command();
        command.args(line.split_whitespace());
        command
    };
    let expected = results(&sandbox, &run(&mut command()).succeeds().stdout);
    run(command().args(["--nodes", "2"])).fails_with(&["does not start other nodes"]);

    let address = free_address();
    let other = Node::start(&sandbox, "node", as_node(command(), 1, &address));
    let printed = run(&mut as_node(command(), 0, &address)).succeeds();
    other.ends(0, &["This node has joined"]);
    let found = results(&sandbox, &printed.stdout);
    assert_eq!((found.1, found.2), (expected.1, expected.2));
}

#[test]
fn a_run_logs_its_mfu_and_on_several_ranks_its_wait_for_collectives() {
    let sandbox = sandbox();
    train(&sandbox, "alone", "max_steps=2").succeeds();
    let alone = Metrics::read(sandbox.path("alone")).train;
    assert!(alone[0]["mfu"].is_f64() && alone[0].get("collective_wait").is_none());

    let printed = train(
        &sandbox,
        "run",
        "max_steps=14 --devices 2 fsdp_parallelism=2",
    )
    .succeeds();
    let (rows, record) = (
        Metrics::read(sandbox.path("run")).train,
        read_json(sandbox.path("run/report.json")),
    );
    let [mfu, waits, times] = ["mfu", "collective_wait", "step_time"].map(|key| column(&rows, key));
    let is_close =
        |found: f64, expected: f64| expected > 0.0 && (found / expected - 1.0).abs() < 1e-6;
    let number = |value: &Value| value.as_f64().unwrap();
    let busy: f64 = mfu.iter().zip(&times).map(|(mfu, time)| mfu * time).sum();
    assert!(is_close(
        busy * number(&record["peak_flops"]),
        number(&record["flops"])
    ));
    let waited = waits.iter().sum();
    assert!(
        is_close(waited, number(&record["collective_wait"]["seconds"]))
            && waited < times.iter().sum()
    );
    assert!(printed.stdout.contains("MFU") && printed.stdout.contains("Collective wait"));
    assert!(read_text(sandbox.path("run/report.html")).contains("waited for collectives"));
    // CPU ranks wait for most of a step by design.
    assert!(!printed.stderr.contains("ft doctor"), "{}", printed.stderr);
}
