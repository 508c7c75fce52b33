//! A run in a bucket, against a real S3 server on loopback.

mod cloud_storage;

use std::net::TcpListener;
use std::process::Command;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};

use crate::resuming::{Running, assert_same, command, sandbox, train};
use crate::support::{Sandbox, fixture, run};

/// Dummy S3 credentials. Setting them stops the client from searching for real ones.
const KEYS: [(&str, &str); 2] = [
    ("AWS_ACCESS_KEY_ID", "test-key"),
    ("AWS_SECRET_ACCESS_KEY", "test-secret"),
];
const RUN: &str = "s3://runs/team/first";

/// SeaweedFS, with a bucket called `runs`.
struct Server {
    endpoint: String,
    client: AmazonS3,
    runtime: Runtime,
    _process: Running,
}

impl Server {
    fn start(sandbox: &Sandbox) -> Self {
        let weed = || {
            sandbox.enter(Command::new(
                std::env::var_os("FT_TEST_WEED").unwrap_or("weed".into()),
            ))
        };
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let mut server = weed();
        server.args("server -s3 -dir=store -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.port.iceberg=0 \
            -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=32 -volume.minFreeSpace=1GiB".split_whitespace());
        for (part, ports) in ["master", "volume", "filer", "s3"]
            .iter()
            .zip(ports.chunks(2))
        {
            server.args([
                format!("-{part}.port={}", ports[0]),
                format!("-{part}.port.grpc={}", ports[1]),
            ]);
        }
        server.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        sandbox.write("store/.keep", "");
        let mut process = Running::start(server.envs(KEYS));

        let endpoint = format!("http://127.0.0.1:{}", ports[6]);
        let client = AmazonS3Builder::new()
            .with_endpoint(&endpoint)
            .with_allow_http(true)
            .with_bucket_name("runs")
            .with_access_key_id(KEYS[0].1)
            .with_secret_access_key(KEYS[1].1);
        let (client, runtime) = (
            client.build().unwrap(),
            Builder::new_current_thread().enable_all().build().unwrap(),
        );
        // SeaweedFS creates the bucket on its administrator's first upload.
        process.until(|| {
            runtime
                .block_on(client.put(&"other/notes.txt".into(), "mine".into()))
                .is_ok()
        });
        Self {
            endpoint,
            client,
            runtime,
            _process: process,
        }
    }

    fn connect(&self, mut command: Command) -> Command {
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_"))
        {
            command.env_remove(name);
        }
        command
            .envs(KEYS)
            .env("AWS_ENDPOINT_URL", &self.endpoint)
            .env("AWS_ALLOW_HTTP", "true");
        command
    }

    /// Every object key below a prefix, listed recursively.
    fn keys(&self, prefix: &str) -> Vec<String> {
        let found = self
            .runtime
            .block_on(self.client.list_with_delimiter(Some(&prefix.into())))
            .unwrap();
        let below = found
            .common_prefixes
            .iter()
            .flat_map(|inner| self.keys(inner.as_ref()));
        below
            .chain(
                found
                    .objects
                    .iter()
                    .map(|object| object.location.to_string()),
            )
            .collect()
    }

    fn read(&self, key: &str) -> Vec<u8> {
        let read = async { self.client.get(&key.into()).await?.bytes().await };
        self.runtime.block_on(read).unwrap().into()
    }
}

#[test]
#[ignore = "needs SeaweedFS: `weed` on PATH, or at $FT_TEST_WEED"]
fn a_run_in_a_bucket_is_locked_by_one_process_and_resumes_after_a_kill() {
    let sandbox = sandbox();
    let server = Server::start(&sandbox);
    let ft = |output: &str, settings: &str| {
        let mut ft = server.connect(command(&sandbox, output, settings));
        ft.env("TMPDIR", sandbox.path(""));
        ft
    };
    run(&mut ft("s3://runs/other", "")).fails_with(&["other files (notes.txt)"]);
    assert_eq!(server.keys("other"), ["other/notes.txt"]);

    // At this LoRA rank the optimiser's state file is large enough for a multipart upload.
    let settings = "lora_r=2048 lora_target_modules=all-linear learning_rate=1e-4 max_steps=40 save_steps=10 save_total_limit=1";
    let mut first = Running::start(&mut ft(RUN, settings));
    first.until(|| {
        server
            .keys("team")
            .iter()
            .any(|key| key.ends_with("/checkpoint.json"))
    });
    drop(first);

    let mut second = Running::start(&mut ft(
        "s3://runs/endless",
        "max_steps=1000000 logging_steps=1000 save_strategy=no",
    ));
    second.until(|| !server.keys("endless").is_empty());
    run(&mut ft("s3://runs/endless", "")).fails_with(&["another run is using it"]);
    drop(second);

    let log = run(&mut ft(RUN, settings)).succeeds().stderr;
    assert!(
        log.contains(&format!("Resuming from {RUN}/checkpoint-")),
        "{log}"
    );
    assert!(
        run(&mut ft(RUN, settings))
            .succeeds()
            .stderr
            .contains("already finished")
    );
    run(&mut ft(RUN, &format!("{settings} seed=1"))).fails_with(&["seed was 42"]);

    let keys = server.keys("team/first");
    for key in &keys {
        sandbox.write(key, server.read(key));
    }
    train(&sandbox, "whole", settings).succeeds();
    assert_same(&sandbox, "team/first", "whole");
    let optimizer = sandbox.path("team/first/checkpoint-40/optimizer/moments-00001.safetensors");
    assert!(optimizer.metadata().unwrap().len() > 8 << 20);
    let any = |part: &str| keys.iter().any(|key| key.contains(part));
    assert!(
        any("tfevents") && any("report.html") && !any("checkpoint-30") && !any(".lock"),
        "{keys:?}"
    );
    sandbox.ft(["generate", "team/first", "the"]).succeeds();
}

#[test]
#[ignore = "needs SeaweedFS: `weed` on PATH, or at $FT_TEST_WEED"]
fn every_rank_writes_and_reads_its_own_objects() {
    let sandbox = sandbox();
    let server = Server::start(&sandbox);
    let settings = "use_peft=false lr_scheduler_type=constant --devices 2 tensor_parallelism=2";
    for (steps, words) in [(2, "Saved s3://"), (4, "Resuming from s3://")] {
        let ft = command(&sandbox, RUN, &format!("{settings} max_steps={steps}"));
        let log = run(server.connect(ft).env("TMPDIR", sandbox.path("")))
            .succeeds()
            .stderr;
        assert!(
            log.contains(words) && !log.contains("cannot write"),
            "{log}"
        );
    }
    let keys = server.keys("team/first");
    let any = |part: &str| keys.iter().any(|key| key.contains(part));
    assert!(
        any("checkpoint-4/optimizer/rank-00001") && !any("/."),
        "{keys:?}"
    );
    for key in &keys {
        sandbox.write(key, server.read(key));
    }
    train(&sandbox, "whole", &format!("{settings} max_steps=4")).succeeds();
    assert_same(&sandbox, "team/first", "whole");
}

#[test]
#[ignore = "needs SeaweedFS: `weed` on PATH, or at $FT_TEST_WEED"]
fn token_shards_in_a_bucket_train_as_they_do_from_a_folder() {
    let sandbox = sandbox();
    let server = Server::start(&sandbox);
    let put = |key: &str, bytes: &[u8]| {
        sandbox.write(key, bytes);
        let (key, bytes) = (key.into(), bytes.to_vec().into());
        server
            .runtime
            .block_on(server.client.put(&key, bytes))
            .unwrap();
    };
    let train = |data: &str, output: &str| {
        let mut ft = server.connect(sandbox.command());
        ft.args("recipe tiny-shakespeare --debug max_length=3 global_batch_size=4".split(' '));
        run(ft.args(["--dataset_name", data, "--output_dir", output]))
    };
    for (kind, file) in [("npy", "int32.npy"), ("tar", "rows.tar")] {
        let shard = std::fs::read(fixture("tokens").join(file)).unwrap();
        for name in ["train/a", "train/b", "val/c"] {
            put(&format!("{kind}/{name}.{kind}"), &shard);
        }
        let [near, far] = ["near", "far"].map(|place| format!("{place}-{kind}"));
        train(kind, &near).succeeds();
        train(&format!("s3://runs/{kind}"), &far).succeeds();
        assert_same(&sandbox, &far, &near);

        // The glob must skip a hidden file and a nested one: the error would name either if it were
        // read.
        for name in ["._a", "a/old"] {
            put(&format!("{kind}/train/{name}.{kind}"), b"junk");
        }
        put(&format!("{kind}/train/b.{kind}"), &shard[..200]);
        train(&format!("s3://runs/{kind}/train/*.{kind}"), "cut")
            .fails_with(&[&format!("s3://runs/{kind}/train/b.{kind}"), "cut short"]);
    }
    train("s3://runs/other", "none").fails_with(&["no .npy or .tar shards"]);
}
