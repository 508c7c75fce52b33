//! The rendered pods run, as local processes, while `ft` follows them through the API server.

use std::fs::File;

use ft::Sources;
use serde_json::{Value, json};

use super::kubelet::{Container, Kubelet};
use super::server::Server;
use super::{AWKWARD, assert_says, eventually, ft};
use crate::launchers::stand_in;
use crate::resuming::{Running, assert_same};
use crate::support::{read_text, repository, run};

/// Floating-point sums depend on the thread count, and only ranks of one launcher split the cores
/// among them. One thread each makes pods and local ranks agree bit for bit.
const ONE_THREAD: (&str, &str) = ("RAYON_NUM_THREADS", "1");

/// Writes a value as YAML. JSON is valid YAML, except that U+2028 must be escaped.
fn as_yaml(value: &Value) -> String {
    value.to_string().replace('\u{2028}', r"\L")
}

fn cluster() -> Server {
    Server::bare().with_job_sets().with_controllers()
}

/// Adds one CPU node and the PersistentVolumeClaim `runs`, already bound, since no volume
/// controller runs here.
fn cpu_node(server: &Server) -> Kubelet<'_> {
    let (size, modes) = (json!({"storage": "1Gi"}), json!(["ReadWriteMany"]));
    let volume = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "runs"},
        "spec": {"capacity": size, "accessModes": modes, "hostPath": {"path": "/runs"}},
    });
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "runs", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"volumeName": "runs", "accessModes": modes, "resources": {"requests": size}},
    });
    server.create("", &volume);
    server.create("", &claim);
    let kubelet = Kubelet::new(server);
    kubelet.add_node("cpu", json!({}), ("nvidia.com/gpu", 0));
    kubelet
}

/// Submits the job `name` with `output_dir` in `claim/run`. The returned `ft` process follows the
/// job, writing to `{name}.out` and `{name}.err`.
fn submit(server: &Server, name: &str, line: &str, more: &[&str]) -> Running {
    let claim = server.sandbox.path("claim").display().to_string();
    let flags =
        format!("--name {name} --image ft --yes --mount runs:{claim} output_dir={claim}/run");
    let [out, err] = ["out", "err"]
        .map(|end| File::create(server.sandbox.path(format!("{name}.{end}"))).unwrap());
    let mut command = ft(&server.sandbox, &format!("{line} {flags}"));
    command.args(["--env", ONE_THREAD.0]).envs([ONE_THREAD]);
    let follower = Running(command.args(more).stdout(out).stderr(err).spawn().unwrap());
    await_words(server, name, "Submitted");
    follower
}

#[track_caller]
fn await_words(server: &Server, name: &str, words: &str) {
    let log = || read_text(server.sandbox.path(format!("{name}.err")));
    eventually(words, || {
        let log = log();
        assert!(
            log.contains(words) || !log.contains("error: the job"),
            "{log}"
        );
        log.contains(words).then_some(())
    });
}

fn start(server: &Server, kubelet: &Kubelet, name: &str) -> (Vec<Value>, Vec<Container>) {
    server.start_jobs(name);
    let pods = eventually("a node for each pod", || {
        let pods = server.pods(name);
        (pods.iter().all(|pod| pod["spec"]["nodeName"].is_string())).then_some(pods)
    });
    let containers = pods.iter().map(|pod| kubelet.start(pod)).collect();
    (pods, containers)
}

fn status(follower: &mut Running) -> Option<i32> {
    eventually("the follower's end", || follower.0.try_wait().unwrap()).code()
}

#[test]
#[ignore = "needs helm and a Kubernetes control plane"]
fn four_pods_that_are_killed_and_preempted_give_the_unbroken_result() {
    // In bf16, pods would round the gradients that cross nodes, and `--local` would not.
    const RUN: &str = "recipe quickstart --debug --nodes 4 max_steps=80 save_steps=10 dataset_name=rows.txt bf16=false \
        lora_dropout=0.1 per_device_train_batch_size=1 sample_max_new_tokens=4 eval_exact_match=false";
    let server = cluster();
    let (kubelet, sandbox) = (cpu_node(&server), &server.sandbox);
    sandbox.write(
        "rows.txt",
        String::from_iter((0..50).map(|n| format!("{n}+{n}={}\n", 2 * n))),
    );
    let prompts = format!("sample_prompts={}", json!(["a \"b\"\n$(NNODES) {{ c }}"]));
    let local = format!("{RUN} --local output_dir=unbroken");
    let unbroken = run(ft(sandbox, &local).arg(&prompts).envs([ONE_THREAD]))
        .succeeds()
        .stdout;

    let mut follower = submit(&server, "job", RUN, &[&prompts]);
    let break_after = |step: usize, containers: &mut [Container], signal| {
        let manifest = sandbox.path(format!("claim/run/checkpoint-{step}/checkpoint.json"));
        containers[2].process.until(|| manifest.exists());
        containers[2].signal(signal);
    };
    let (_, mut containers) = start(&server, &kubelet, "job");
    break_after(10, &mut containers, "KILL");
    assert_eq!(kubelet.finish(containers), [1, 1, 137, 1]);
    await_words(&server, "job", "The job is stopping");
    assert_eq!(server.judge("job"), "RestartJobSet");

    let (_, mut containers) = start(&server, &kubelet, "job");
    break_after(30, &mut containers, "TERM");
    assert_eq!(kubelet.finish(containers), [143; 4]);
    await_words(&server, "job", "Stopped after step");
    assert_eq!(server.judge("job"), "RestartJobSetAndIgnoreMaxRestarts");

    let (pods, containers) = start(&server, &kubelet, "job");
    assert_eq!(kubelet.finish(containers), [0; 4]);
    assert_eq!(server.judge("job"), "Complete");
    assert_eq!(status(&mut follower), Some(0));
    assert_same(sandbox, "claim/run", "unbroken");

    // Although the log stream was dropped once, `ft` must relay each line exactly once: progress to
    // stderr and the result to stdout.
    let [out, err] = ["job.out", "job.err"].map(|name| read_text(sandbox.path(name)));
    let log = kubelet.log(&pods[0]);
    let (progress, result) = log.split_once("== Result ==\n").unwrap();
    let is_ours = |line: &&str| line.starts_with("After restart 2, ");
    let relayed: String = err
        .split_inclusive('\n')
        .filter(|line| !is_ours(line))
        .collect();
    assert!(
        relayed.ends_with(progress),
        "{err}\n--- and the pod's:\n{log}"
    );
    assert_says(progress, &["Resuming from"]);
    assert_eq!(out, result);
    let metrics = |text: &str| {
        let is_timed = |line: &&str| line.starts_with("MFU") || line.starts_with("Collective wait");
        let lines = text.lines().take_while(|line| !line.starts_with("Report"));
        Vec::from_iter(lines.filter(|line| !is_timed(line))).join("\n")
    };
    assert_eq!(metrics(&out), metrics(&unbroken));
    assert_says(&out, &["Training loss", "$(NNODES) {{ c }}"]);

    assert_eq!(
        server.ft("jobs logs job").succeeds().stdout,
        format!("{progress}{result}")
    );
    assert_eq!(
        server.ft("jobs logs job --node 3").succeeds().stdout,
        kubelet.log(&pods[3])
    );
    assert_says(
        &server.ft("jobs status job").succeeds().stdout,
        &["completed", "Restarts          2"],
    );
}

#[test]
#[ignore = "needs helm and a Kubernetes control plane"]
fn what_is_sent_arrives_unchanged_and_a_failure_gives_its_status() {
    let server = cluster();
    let (kubelet, sandbox) = (cpu_node(&server), &server.sandbox);

    // The rows lack the text column, an error that is found only once the pods run.
    let rows = format!("{}\n", json!({"words": AWKWARD}));
    sandbox.write("data/rows.jsonl", &rows);
    sandbox.write(
        "run.yaml",
        format!(
            r#"sample_prompts: [{}, "\e\x7f\N"]"#,
            as_yaml(&json!(AWKWARD))
        ),
    );
    let line = "train --recipe quickstart --debug --config run.yaml --nodes 2 dataset_name=data/rows.jsonl";
    let mut follower = submit(&server, "bad", line, &[]);
    let (_, containers) = start(&server, &kubelet, "bad");
    let root = containers[1].root.join("workload");
    assert_eq!(kubelet.finish(containers), [2, 2]);
    assert_eq!(server.judge("bad"), "FailJobSet");
    assert_eq!(status(&mut follower), Some(2));
    assert_says(
        &read_text(sandbox.path("bad.err")),
        &["not retried", "words"],
    );
    assert_says(
        &server.ft("jobs status bad").succeeds().stdout,
        &["failed", "exited with 2", "words"],
    );
    assert_eq!(read_text(root.join("work/data/rows.jsonl")), rows);
    let settings = Sources::new()
        .file(root.join("configs/config.yaml"))
        .unwrap();
    assert_eq!(
        settings.resolve().unwrap().sample_prompts,
        [AWKWARD, "\x1b\x7f\u{85}"]
    );

    // Install the chart with plain Helm and no Secret on an A4 node, where the user's NCCL settings
    // must override those of Google's gIB plugin.
    kubelet.add_node(
        "a4",
        json!({"cloud.google.com/gke-accelerator": "nvidia-b200"}),
        ("nvidia.com/gpu", 8),
    );
    stand_in(sandbox, "gib", "export NCCL_NET=gIB NCCL_DEBUG=VERSION");
    let launcher = "printf '%s|' \"$1\" \"$2\" \"$GIVEN\" $NCCL_NET $NCCL_DEBUG ${#FT_JOB_SECRET} >seen; exit 9";
    let values = json!({
        "workload_launcher": launcher,
        "workload": {
            "image": "ft",
            "max_workload_restarts": 0,
            "arguments": [AWKWARD, 1_000_000],
            "envs": [
                {"name": "GIVEN", "value": AWKWARD},
                {"name": "NCCL_INIT_SCRIPT", "value": sandbox.path("bin/gib")},
            ],
        },
    });
    sandbox.write("values.yaml", as_yaml(&values));
    sandbox.write("config", AWKWARD);
    let mut helm =
        server.command("helm install plain --values values.yaml --set-file workload_config=config");
    run(helm.arg(repository("recipes/chart"))).succeeds();
    let (pods, containers) = start(&server, &kubelet, "plain");
    assert_eq!(pods[0]["spec"]["nodeName"], "a4");
    let root = containers[0].root.join("workload");
    assert_eq!(kubelet.finish(containers), [9]);
    assert_eq!(
        read_text(root.join("work/seen")),
        format!("{AWKWARD}|1000000|{AWKWARD}|gIB|WARN|36|")
    );
    assert_eq!(read_text(root.join("configs/config.yaml")), AWKWARD);
    assert_eq!(server.judge("plain"), "RestartJobSet");
    let followed = server.ft("jobs logs plain --follow");
    assert_eq!(followed.code, Some(9));
    followed.fails_with(&["no restart left", "node 0 exited with 9"]);
}
