//! `--nodes N` with no cluster.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use ft::{Settings, Sources};
use rand::{Rng, SeedableRng};
use serde_json::Value;

use super::{HUB_TOKEN, assert_says, ft, job_of, text};
use crate::launchers::{path_with_ft, stand_in};
use crate::support::{Sandbox, run};

/// The Kubernetes manifests that `--dry-run` prints.
struct Manifests(Vec<Value>);

impl Manifests {
    #[track_caller]
    fn of(sandbox: &Sandbox, line: &str) -> Self {
        let yaml = run(ft(sandbox, line).arg("--dry-run")).succeeds().stdout;
        Self(serde_saphyr::from_multiple(&yaml).unwrap())
    }

    fn find(&self, pointer: &str) -> Option<&Value> {
        self.0.iter().find_map(|object| object.pointer(pointer))
    }

    fn settings(&self) -> Settings {
        let config = text(self.find("/data/config.yaml").unwrap());
        Sources::new()
            .yaml("config", config)
            .unwrap()
            .resolve()
            .unwrap()
    }

    fn files(&self) -> BTreeSet<String> {
        let encoded = self.find("/binaryData/files.tar.gz").map(text);
        let Some(bytes) = encoded.map(|text| BASE64_STANDARD.decode(text).unwrap()) else {
            return BTreeSet::new();
        };
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..]));
        let entries = archive.entries().unwrap();
        entries
            .map(|entry| entry.unwrap().path().unwrap().display().to_string())
            .collect()
    }
}

#[test]
fn with_no_cluster_the_error_names_the_choices() {
    let sandbox = Sandbox::offline();
    let mut command = ft(&sandbox, "recipe paligemma2 --nodes 4");
    run(command.env("PATH", sandbox.path("empty"))).fails_with(&[
        "kubectl",
        "--local",
        "--dry-run",
        "Slurm",
    ]);
    run(&mut ft(
        &sandbox,
        "recipe paligemma2 --nodes 4 lerning_rate=1",
    ))
    .fails_with(&["`learning_rate`"]);
}

#[test]
fn a_value_given_to_env_is_refused_and_not_repeated() {
    let sandbox = Sandbox::offline();
    for word in [format!("HF_TOKEN={HUB_TOKEN}"), HUB_TOKEN.into()] {
        let line = format!("recipe paligemma2 --nodes 4 --dry-run --env {word}");
        let printed = run(&mut ft(&sandbox, &line)).fails_with(&["--env", "export"]);
        assert!(!printed.stderr.contains(HUB_TOKEN));
    }
}

#[test]
#[ignore = "needs helm"]
fn a_dry_run_prints_manifests_with_placeholders_and_no_secret() {
    let sandbox = Sandbox::offline();
    let printed =
        run(ft(&sandbox, "recipe paligemma2 --nodes 4 --dry-run").env("HF_TOKEN", HUB_TOKEN))
            .succeeds();
    assert_says(
        &printed.stdout,
        &[
            "output_dir: gs://PLACEHOLDER/",
            "image: \"PLACEHOLDER\"",
            "# PLACEHOLDER stands",
        ],
    );
    assert!(!printed.stdout.contains(HUB_TOKEN) && !printed.stdout.contains("kind: Secret"));

    for recipe in crate::recipes::recipes() {
        let line = format!("recipe {recipe} output_dir=gs://a/b");
        let local = run(ft(&sandbox, &line).arg("--dry-run")).succeeds().stdout;
        let manifests = Manifests::of(
            &sandbox,
            &format!("{line} --accelerator v5e-256 --slices 2"),
        );
        assert_eq!(manifests.find("/data/config.yaml").unwrap(), &local);
    }

    // Command-line flags override a Helm values file.
    sandbox.write(
        "values.yaml",
        "{queue: q, workload: {gpus: 32, image: theirs}}",
    );
    let manifests = Manifests::of(&sandbox, "recipe paligemma2 --values values.yaml --nodes 2");
    let job = job_of(manifests.0.last().unwrap());
    assert_eq!(job["parallelism"], 2);
    assert_eq!(job["template"]["spec"]["containers"][0]["image"], "theirs");

    for (flags, words) in [
        ("--nodes 2 tensor_parallelism=3", "has 16"),
        ("--nodes 2 --accelerator a5", "unknown accelerator"),
        ("--nodes 2 --mount gs://bucket/folder:/data", "whole bucket"),
        ("--nodes 2 --name First", "small letter"),
    ] {
        run(&mut ft(
            &sandbox,
            &format!("recipe paligemma2 --dry-run {flags}"),
        ))
        .fails_with(&[words]);
    }
}

#[test]
#[ignore = "needs helm"]
fn small_local_files_are_sent_and_others_are_told_where_to_go() {
    const JOB: &str = "recipe quickstart --nodes 2 --mount gs://bucket:/mounted";
    let sandbox = Sandbox::offline();
    for name in [
        "set/train.jsonl",
        "set/more/test.jsonl",
        "set/.env",
        "set/.git/config",
        "chat.jinja",
        "seen/a.png",
        "seen/b.png",
    ] {
        sandbox.write(name, "{\"text\": \"a\"}\n");
    }
    sandbox.write("shape/config.json", r#"{"model_type": "llama"}"#);
    sandbox.write(
        "seen/rows.jsonl",
        "{\"image\": \"a.png\", \"text\": \"a\"}\n",
    );
    for (settings, files) in [
        (
            "dataset_name=set chat_template_path=chat.jinja",
            &["chat.jinja", "set/more/test.jsonl", "set/train.jsonl"][..],
        ),
        (
            "model_name_or_path=scratch:shape tokenizer_name_or_path=train:bpe",
            &["shape/config.json"],
        ),
        ("dataset_name=set/t*.jsonl", &["set/train.jsonl"]),
        (
            r#"datasets=[{"path":"json","data_files":"set/train.jsonl"}]"#,
            &["set/train.jsonl"],
        ),
        (
            "dataset_name=seen/rows.jsonl",
            &["seen/a.png", "seen/rows.jsonl"],
        ),
        (
            "dataset_name=/mounted/rows.jsonl model_name_or_path=owner/model",
            &[],
        ),
    ] {
        let found = Manifests::of(&sandbox, &format!("{JOB} {settings}")).files();
        assert_eq!(Vec::from_iter(&found), files, "{settings}");
    }
    let outside = sandbox.path("set/train.jsonl");
    let manifests = Manifests::of(
        &sandbox,
        &format!("{JOB} dataset_name={}", outside.display()),
    );
    let sent = manifests.files().pop_first().unwrap();
    assert_eq!(
        manifests.settings().data.dataset_name,
        Some(format!("./{sent}"))
    );

    let mut noise = vec![0; 400 << 10];
    rand_chacha::ChaCha8Rng::seed_from_u64(1).fill(&mut noise[..]);
    sandbox.write("model/config.json", r#"{"model_type": "llama"}"#);
    sandbox.write("model/model.safetensors", noise);
    sandbox.write(
        "far.jsonl",
        serde_json::json!({"image": sandbox.path("seen/a.png")}).to_string(),
    );
    for (settings, words) in [
        (
            "model_name_or_path=model",
            &["model_name_or_path=model", "too large", "--mount"][..],
        ),
        ("dataset_name=absent.jsonl", &["absent.jsonl", "no file"]),
        (
            "dataset_name=/elsewhere/rows",
            &["/elsewhere/rows", "--mount"],
        ),
        ("dataset_name=far.jsonl", &["a.png", "relative"]),
        (
            "resume_from_checkpoint=runs/checkpoint-5",
            &["resume_from_checkpoint", "--mount"],
        ),
    ] {
        run(&mut ft(&sandbox, &format!("{JOB} --dry-run {settings}"))).fails_with(words);
    }
}

#[test]
#[ignore = "needs helm"]
fn a_model_that_the_pods_would_be_refused_is_not_submitted() {
    const PASSED: &str = "the cluster was asked for the job";
    let sandbox = Sandbox::offline();
    let kubectl =
        format!("case $* in *view*|*--raw*) echo {{}} ;; *) echo {PASSED} >&2; exit 1 ;; esac");
    stand_in(&sandbox, "kubectl", &kubectl);
    let helm = format!(
        "[ $1 = template ] || {{ echo {PASSED} >&2; exit 1; }}; PATH=${{PATH#*:}} exec helm \"$@\""
    );
    stand_in(&sandbox, "helm", &helm);
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let hub = format!("http://{}", server.server_addr());
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let _ = request.respond(tiny_http::Response::empty(401));
        }
    });
    let closed = format!("http://127.0.0.1:{}", super::server::free_ports::<1>()[0]);
    let job = "recipe quickstart --nodes 2 --image ft:1 output_dir=gs://a/b model_name_or_path=a/b";
    let own_token = "--set workload.envs[0].name=HF_TOKEN,workload.envs[0].valueFrom.secretKeyRef.name=a,\
        workload.envs[0].valueFrom.secretKeyRef.key=b";
    for (endpoint, offline, flags, words) in [
        (
            &hub,
            "0",
            "",
            &["`a/b` is not here", "HF_HUB_OFFLINE=1"][..],
        ),
        (&hub, "0", own_token, &["their HF_TOKEN", PASSED]),
        (&hub, "0", "--mount claim:/workload/work/a", &[PASSED]),
        (
            &hub,
            "0",
            "--mount claim:/m model_name_or_path=/m/b",
            &[PASSED],
        ),
        (&hub, "1", "", &[PASSED]),
        (&closed, "0", "", &["not checked", PASSED]),
    ] {
        let mut command = ft(&sandbox, &format!("{job} --env HF_ENDPOINT {flags}"));
        command
            .env("HF_ENDPOINT", endpoint)
            .env("HF_HUB_OFFLINE", offline);
        run(command.env("PATH", path_with_ft(&sandbox))).fails_with(words);
    }
}

#[test]
fn a_wrong_input_exits_with_2_and_an_outage_with_the_retryable_1() {
    let sandbox = Sandbox::offline();
    let closed = format!("http://127.0.0.1:{}", super::server::free_ports::<1>()[0]);
    for (setting, status) in [
        ("dataset_name=absent.jsonl", 2),
        ("model_name_or_path=./absent", 2),
        ("dataset_name=owner/rows", 1),
        ("model_name_or_path=owner/model", 1),
    ] {
        let mut command = ft(&sandbox, &format!("recipe quickstart --debug {setting}"));
        let finished = run(command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &closed));
        assert_eq!(finished.code, Some(status), "{}", finished.stderr);
    }
}

#[test]
#[ignore = "needs helm"]
fn doctor_is_a_job_that_needs_no_output_and_is_not_restarted() {
    let manifests = Manifests::of(&Sandbox::offline(), "doctor --nodes 4 --image mine");
    let all = Value::from(manifests.0.clone()).to_string();
    assert_says(
        &all,
        &[r#""ft","doctor","--config","/workload/configs/config.yaml","--nodes","4"]"#],
    );
    assert!(!all.contains("PLACEHOLDER"), "{all}");
    assert_eq!(
        manifests.find("/spec/failurePolicy/maxRestarts").unwrap(),
        0
    );
}

#[test]
#[ignore = "needs helm"]
fn a_rewards_modules_travel_with_the_job() {
    let sandbox = crate::rewards::sandbox("import os\nfrom shared import checks");
    sandbox.write("lib/shared/checks.py", "");
    sandbox.write("unused.py", "");
    sandbox.write("judge/config.json", "{}");
    let line = "grpo --config config.yaml --nodes 2 output_dir=gs://a/b model_name_or_path=a/b \
                reward_model_name_or_path=judge reward_funcs=[mine.reward,installed.reward] \
                python=lib";
    let printed = run(ft(&sandbox, line).arg("--dry-run").env("PYTHONPATH", "lib")).succeeds();
    assert_says(&printed.stderr, &["`installed`", "the image must have it"]);
    assert_says(&printed.stderr, &["python=lib is not sent"]);
    let manifests = Manifests(serde_saphyr::from_multiple(&printed.stdout).unwrap());
    let expected = "judge/config.json mine.py rows.jsonl shared/checks.py".split(' ');
    assert_eq!(manifests.files(), expected.map(String::from).collect());
    assert_eq!(manifests.settings().trainer, ft::TrainerKind::Grpo);
}
