//! `ft push`, `push_to_hub` and downloads, against a loopback Hub.

#[allow(dead_code, reason = "the unit tests use the rest")]
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, run};
use ft_hub::test_server::{Fault, TOKEN, TestServer};

const REPO: &str = "models/acme/tuned";

struct Stage {
    sandbox: Sandbox,
    server: TestServer,
}

impl Stage {
    fn new() -> Self {
        Self {
            sandbox: Sandbox::offline().with_models(),
            server: TestServer::start(),
        }
    }

    fn command(&self, token: &str, words: &str) -> Command {
        let mut command = self.sandbox.command();
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("NO_PROXY", "127.0.0.1")
            .env("HF_ENDPOINT", self.server.endpoint())
            .env("HF_HOME", self.server.cache())
            .env("HF_TOKEN", token)
            .args(words.split(' '));
        command
    }

    /// Runs `ft` with this `HF_TOKEN`, and checks that the token leaked to no output, file or other
    /// host.
    fn ft_as(&self, token: &str, words: &str) -> Finished {
        let finished = run(&mut self.command(token, words));
        let printed = format!("{}{}", finished.stdout, finished.stderr);
        assert!(
            !printed.contains(TOKEN) && !printed.contains("s3cret"),
            "{printed}"
        );
        assert!(!self.server.has_leaked());
        for path in glob::glob(self.sandbox.path("**/*").to_str().unwrap()).unwrap() {
            let path = path.unwrap();
            let bytes = fs::read(&path).unwrap_or_default();
            assert!(
                memchr::memmem::find(&bytes, TOKEN.as_bytes()).is_none(),
                "{path:?}"
            );
        }
        finished
    }

    fn ft(&self, words: &str) -> Finished {
        self.ft_as(TOKEN, words)
    }

    /// Lists the Hub repository's files, asserting that each equals its copy in the local `folder`.
    fn uploaded(&self, folder: &str, branch: &str) -> String {
        let files = self.server.files(REPO, branch);
        for (name, bytes) in &files {
            let local = fs::read(self.sandbox.path(folder).join(name)).unwrap();
            assert!(local == *bytes, "{name} differs");
        }
        Vec::from_iter(files.into_keys()).join(" ")
    }

    fn count_requests(&self, part: &str) -> usize {
        let requests = self.server.take_requests();
        requests.iter().filter(|line| line.contains(part)).count()
    }
}

const MODEL: &str = "chat_template.jinja config.json generation_config.json model.safetensors \
                     tokenizer.json tokenizer_config.json";

#[test]
fn a_new_repository_is_private_and_gets_only_the_model() {
    let stage = Stage::new();
    for name in [
        ".env",
        "data.jsonl",
        "optimizer.safetensors",
        "checkpoint-1/config.json",
    ] {
        stage.sandbox.write(format!("gemma/{name}"), "mine");
    }
    let printed = stage.ft("push gemma tuned").succeeds();
    assert!(printed.stdout.ends_with("/acme/tuned\n") && printed.stderr.contains("data.jsonl"));
    assert_eq!(stage.uploaded("gemma", "main"), MODEL);
    assert!(stage.server.is_private(REPO));

    stage.sandbox.write("gemma/quantization_config.json", "{}");
    stage.ft("push gemma tuned").succeeds();
    assert!(
        stage
            .uploaded("gemma", "main")
            .contains("quantization_config.json")
    );

    stage.ft("push gemma acme/open --public").succeeds();
    assert!(!stage.server.is_private("models/acme/open"));
}

#[test]
fn a_multipart_upload_retries_failures_and_is_not_repeated() {
    let stage = Stage::new();
    // The file uploads in eleven parts, which catches part numbers that are sorted as text (10
    // before 2).
    let bytes = (0..4_000_001_u32).flat_map(u32::to_le_bytes);
    stage.sandbox.write("big.gguf", Vec::from_iter(bytes));
    stage.server.spoil("&n=2", Fault::Status(503), 2);
    stage.server.spoil("/commit/", Fault::Status(429), 1);
    stage.ft("push big.gguf acme/tuned").succeeds();
    assert_eq!(stage.uploaded("", "main"), "big.gguf");
    assert_eq!(stage.count_requests("PUT"), 11 + 2);

    stage
        .ft("push big.gguf acme/tuned --revision v2/a")
        .succeeds();
    assert_eq!(stage.uploaded("", "v2/a"), "big.gguf");
    assert_eq!(stage.count_requests("PUT"), 0);
}

#[test]
fn an_earlier_models_files_do_not_stay_to_be_loaded() {
    let stage = Stage::new();
    stage.ft("push qwen2 acme/tuned").succeeds();
    stage.ft("push gemma acme/tuned").succeeds();
    assert_eq!(stage.uploaded("gemma", "main"), MODEL);
    (stage.ft("push cases/gemma_lora/adapter acme/tuned"))
        .fails_with(&["whole model", "ft export"]);
    assert_eq!(stage.uploaded("gemma", "main"), MODEL);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let stage = Stage::new();
    stage.server.spoil("/preupload/", Fault::Moved, 1);
    stage.ft("push gemma acme/tuned").fails_with(&["401"]);
    stage.server.spoil("/commit/", Fault::Status(400), 1);
    stage
        .ft("push gemma acme/tuned")
        .fails_with(&["400", "[hidden]"]);

    fs::write(stage.server.cache().join("token"), format!("{TOKEN}\n")).unwrap();
    stage.server.spoil("/commit/", Fault::Status(400), 1);
    (stage.ft_as("", "push gemma acme/tuned")).fails_with(&["[hidden]"]);
    stage.ft_as("", "push gemma acme/tuned").succeeds();
}

#[test]
fn what_cannot_be_pushed_creates_no_repository() {
    let stage = Stage::new();
    stage
        .ft("push data acme/tuned")
        .fails_with(&["data holds no finished model"]);
    stage.ft("push gemma a/b/c").fails_with(&["not a Hub id"]);
    assert_eq!(stage.count_requests(""), 0);
}

const TRAIN: &str = "train --config cases/gemma_lora/config.yaml output_dir=tuned push_to_hub=true";

#[test]
fn a_missing_token_or_write_access_stops_a_run_before_it_trains() {
    let stage = Stage::new();
    stage
        .ft_as("", TRAIN)
        .fails_with(&["push_to_hub", "needs a token"]);
    stage
        .ft_as("hf_wrong", TRAIN)
        .fails_with(&["401", "HF_TOKEN"]);
    (stage.ft(&format!("{TRAIN} hub_model_id=other/tuned"))).fails_with(&["403", "write access"]);
    assert!(!stage.sandbox.path("tuned").exists());
}

#[test]
fn a_failed_upload_loses_nothing_and_says_how_to_retry() {
    let stage = Stage::new();
    stage.server.spoil("/commit/", Fault::Status(500), 5);
    stage
        .ft(TRAIN)
        .fails_with(&["safe in tuned", "same command"]);
    assert_eq!(stage.uploaded("tuned", "main"), "");
    assert!(
        stage
            .ft(TRAIN)
            .succeeds()
            .stderr
            .contains("already finished")
    );
    assert!(
        stage
            .uploaded("tuned", "main")
            .contains("adapter_model.safetensors")
    );
}

#[test]
fn a_run_is_uploaded_with_a_card_that_names_its_base_licence_data_and_results() {
    let stage = Stage::new();
    let read = |name| {
        (
            name,
            fs::read(stage.sandbox.path("gemma").join(name)).unwrap(),
        )
    };
    let mut base = Vec::from_iter(MODEL.split(' ').map(read));
    let theirs = "\u{feff}---\r\nlicense: other\r\nlicense_name: \"a: b\\n---\\n# <b>\"\r\n---\r\n";
    base.push(("README.md", theirs.into()));
    let base = Vec::from_iter(base.iter().map(|(name, bytes)| (*name, &bytes[..])));
    stage.server.commit("models/acme/base", "main", &base);
    let data = (stage.sandbox).copy(stage.sandbox.path("data/completion"), "x/\"rows\":#<i>");

    let data = data.display();
    let words =
        format!("{TRAIN} model_name_or_path=acme/base dataset_name={data} save_strategy=epoch");
    stage.ft(&words).succeeds();
    assert!(stage.server.is_private(REPO));
    assert_eq!(
        stage.uploaded("tuned", "main"),
        "README.md adapter_config.json adapter_model.safetensors chat_template.jinja \
         generation_config.json metrics.jsonl tokenizer.json tokenizer_config.json"
    );
    let card = String::from_utf8(stage.server.files(REPO, "main")["README.md"].clone()).unwrap();
    let (front, body) = card
        .strip_prefix("---\n")
        .unwrap()
        .split_once("\n---\n")
        .unwrap();
    let front: Value = serde_saphyr::from_str(front).unwrap();
    let keys = ["base_model", "license", "license_name", "datasets"].map(|key| &front[key]);
    assert_eq!(
        json!(keys),
        json!(["acme/base", "other", "a: b\n---\n# <b>", null])
    );
    assert!(body.contains("\n    Data     \"rows\":#<i>\n") && body.contains("| Held-out loss |"));
    assert!(
        body.lines()
            .all(|line| !line.contains('<') || line.starts_with("    "))
    );
    assert!(
        !card.contains(stage.sandbox.path("").to_str().unwrap()),
        "{card}"
    );
}

#[test]
fn a_download_says_that_it_waits_out_a_rate_limit_and_can_do_without_xet() {
    let (stage, data) = (Stage::new(), "datasets/acme/rows");
    let rows = ("train.jsonl", &br#"{"text": "otters swim"}"#[..]);
    stage.server.commit(data, "main", &[rows]);
    stage.server.use_xet(data);
    stage.server.limit_rate("GET /datasets");
    let mut ft = stage.command(
        TOKEN,
        "data model_name_or_path=llama dataset_name=acme/rows",
    );
    let log = run(ft.env("HF_HUB_DISABLE_XET", "1")).succeeds().stderr;
    assert!(
        log.contains("rate limit is reached; trying again in"),
        "{log}"
    );
    assert_eq!(stage.count_requests("xet"), 0);
}

#[test]
fn a_run_whose_url_has_changed_is_refused_and_resumes_on_the_copy_that_is_named() {
    let (stage, data) = (Stage::new(), "datasets/acme/rows");
    let url = format!("{}/{data}/resolve/main/rows.txt", stage.server.storage());
    let train = |data: &str, steps: usize| {
        let common =
            "model_name_or_path=llama output_dir=run lr_scheduler_type=constant save_steps=1";
        stage.ft(&format!(
            "train {common} dataset_name={data} max_steps={steps}"
        ))
    };
    stage
        .server
        .commit(data, "main", &[("rows.txt", b"otters swim")]);
    train(&url, 1).succeeds();
    stage
        .server
        .commit(data, "main", &[("rows.txt", b"herons wade")]);
    let refused = train(&url, 2);
    assert_eq!(refused.code, Some(2), "{}", refused.stderr);
    let (_, rest) = refused.stderr.split_once("set dataset_name=").unwrap();
    let log = train(rest.lines().next().unwrap(), 2).succeeds().stderr;
    assert!(log.contains("Resuming from"), "{log}");
}

#[test]
fn a_classifiers_adapter_is_uploaded_with_its_labels() {
    let stage = Stage::new();
    let config = "heads/cases/multi_label_lora/config.yaml";
    (stage.ft(&format!(
        "train --config {config} output_dir=run max_steps=1"
    )))
    .succeeds();
    stage.ft("push run acme/tuned").succeeds();
    assert!(stage.uploaded("run", "main").contains("score_config.json"));
}
