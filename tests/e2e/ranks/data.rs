//! Ranks divide the reading and tokenising of the data, and get what one process gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use ft::{Sources, Tokenizer};
use ft_data::{Answer, Batch, Call, Counts, Data, ModelLimits, Position, Ranks};
use ft_hub::ModelFiles;
use ft_runtime::comm::World;
use serde_json::json;

use super::{F32, Node, as_node, assert_alike, free_address};
use crate::resuming::{command, rows, sandbox, train};
use crate::support::{Sandbox, fixture, read_text, run};

/// Ranks that count the bytes which they send on request.
struct CountingRanks<'a>(&'a World, Arc<AtomicUsize>);

impl Ranks for CountingRanks<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, own: String) -> Result<Vec<String>> {
        self.0.all_gather_object(own)
    }

    fn serve(&self, answer: Answer) -> Result<Call> {
        let sent = self.1.clone();
        let service = self.0.serve(move |request| {
            let reply = answer(request);
            sent.fetch_add(reply.len(), SeqCst);
            reply
        })?;
        Ok(Box::new(move |requests| service.call(requests)))
    }
}

/// Each split's counts and first batches, or the error.
type Prepared = Result<Vec<(Counts, Vec<Batch>)>, String>;

/// Asserts that three ranks prepare what one process does. Returns that, and how many ranks sent any rows.
#[track_caller]
fn prepare_alike(sandbox: &Sandbox, model: &str, yaml: &str) -> (Prepared, usize) {
    let yaml = yaml.replace("HERE", sandbox.path("").to_str().unwrap());
    let model = fixture("models").join(model).display().to_string();
    let sources = Sources::new().yaml("test", &format!("model_name_or_path: {model}\n{yaml}"));
    let settings = sources.unwrap().resolve().unwrap();
    let files = ModelFiles::open(&model, None).unwrap();
    let (tokenizer, _) = Tokenizer::for_settings(&files, &settings.data).unwrap();
    let limits = ModelLimits {
        context: 512,
        vocabulary: tokenizer.vocabulary(),
    };
    let prepare = |ranks: Option<&dyn Ranks>| -> Prepared {
        let data = Data::prepare_on(ranks, &settings.data_config(), &tokenizer, limits);
        let Data { train, eval, .. } = data.map_err(|error| format!("{error:#}"))?;
        let splits = [train].into_iter().chain(eval).map(|split| {
            let batches = split.batches(16, Position::default()).take(3);
            (
                split.counts().clone(),
                batches.map(Result::unwrap).collect(),
            )
        });
        Ok(splits.collect())
    };
    let expected = prepare(None);
    let sent = World::on_threads(3, |world| {
        let ranks = CountingRanks(&world, Arc::default());
        assert!(prepare(Some(&ranks)) == expected, "{yaml}");
        world.barrier().map(|()| ranks.1.load(SeqCst))
    });
    (
        expected,
        sent.unwrap().into_iter().filter(|&bytes| bytes > 0).count(),
    )
}

/// Writes five files of different rows to `parts/`.
fn write_parts(sandbox: &Sandbox) {
    for (part, lines) in Vec::from_iter(rows(40).lines()).chunks(8).enumerate() {
        sandbox.write(
            format!("parts/train-{part}.jsonl"),
            lines.join("\n") + "\n\n",
        );
    }
}

#[test]
fn ranks_that_share_the_rows_get_the_counts_and_batches_of_one_process() {
    let sandbox = sandbox();
    write_parts(&sandbox);
    // A chunk has at most 16,384 rows, so this one file has four.
    let ids = (0..50_000).map(|row| {
        format!(
            "{{\"input_ids\": [{}, {}, 9]}}\n",
            20 + row % 97,
            20 + row % 89
        )
    });
    sandbox.write("long.jsonl", String::from_iter(ids));
    for yaml in [
        "dataset_name: HERE/parts\nmax_length: 20\neval_max_length: 9\neval_strategy: epoch\ntest_split_size: 7",
        "dataset_name: HERE/parts\nmax_length: 24\npacking: true\npacking_strategy: wrapped",
        "dataset_name: HERE/long.jsonl",
        "datasets: [{path: HERE/parts, split: 'train[3:30]', fraction: 1}, {path: HERE/parts, fraction: 2}]",
    ] {
        let (prepared, senders) = prepare_alike(&sandbox, "llama", yaml);
        assert!(
            prepared.is_ok() && senders == 3,
            "{yaml}: {senders} {:?}",
            prepared.err()
        );
    }
}

#[test]
fn ranks_share_labelled_rows_too() {
    let sandbox = sandbox();
    for part in 0..4 {
        let row = |row: usize| {
            let (text, answer) = (format!("otters {part} {}", row / 2), " eat".repeat(row + 1));
            let pair = json!({"prompt": text, "chosen": answer, "rejected": " sleep"});
            [
                pair,
                json!({"text": text, "label": format!("class {}", (part + row) / 3)}),
            ]
        };
        for (at, folder) in ["pairs", "texts"].into_iter().enumerate() {
            let lines = (0..6).map(|index| format!("{}\n", row(index)[at]));
            sandbox.write(
                format!("{folder}/train-{part}.jsonl"),
                String::from_iter(lines),
            );
        }
    }
    for (trainer, folder) in [
        ("dpo", "pairs"),
        ("kto", "pairs"),
        ("reward", "pairs"),
        ("classify", "texts"),
    ] {
        let held_out = "eval_strategy: epoch\ntest_split_size: 4\nmax_length: 24";
        let yaml = format!("trainer: {trainer}\ndataset_name: HERE/{folder}\n{held_out}");
        let (prepared, senders) = prepare_alike(&sandbox, "llama", &yaml);
        assert_eq!((prepared.unwrap().len(), senders), (2, 3), "{trainer}");
    }
}

#[test]
fn bad_rows_in_any_ranks_share_are_named_or_skipped_as_in_one_process() {
    let sandbox = sandbox();
    write_parts(&sandbox);
    for part in [2, 4] {
        let file = format!("parts/train-{part}.jsonl");
        sandbox.write(&file, read_text(sandbox.path(&file)) + "{\"text\": \n");
    }
    let error = prepare_alike(&sandbox, "llama", "dataset_name: HERE/parts")
        .0
        .unwrap_err();
    assert!(
        error.contains("train-2.jsonl:10") && error.contains("train-4.jsonl:10"),
        "{error}"
    );
    let (skipped, senders) = prepare_alike(
        &sandbox,
        "llama",
        "dataset_name: HERE/parts\nskip_bad_rows: true",
    );
    assert_eq!((skipped.unwrap()[0].0.skipped.rows, senders), (2, 3));
}

#[test]
fn rows_that_name_images_are_shared_and_rows_that_hold_them_are_not() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let sandbox = sandbox();
    sandbox.copy(fixture("models/data"), "");
    let captions = read_text(sandbox.path("captions/train.jsonl"));
    for part in 0..4 {
        sandbox.write(format!("parts/train-{part}.jsonl"), &captions);
    }
    let (prepared, senders) = prepare_alike(&sandbox, "paligemma2", "dataset_name: HERE/parts");
    assert!(prepared.unwrap()[0].0.images > 0 && senders == 3);

    let inline = BASE64_STANDARD.encode(std::fs::read(sandbox.path("pictures/6.png")).unwrap());
    sandbox.write(
        "parts/train-3.jsonl",
        captions.replace("../pictures/6.png", &inline),
    );
    let (prepared, senders) = prepare_alike(&sandbox, "paligemma2", "dataset_name: HERE/parts");
    assert!(prepared.is_ok() && senders == 0);
}

#[test]
fn a_node_reads_only_its_own_files_and_a_stale_copy_is_named() {
    let settings = format!("{F32} dataset_name=parts max_length=30 max_steps=4 save_strategy=no");
    let (first, second) = (sandbox(), sandbox());
    [&first, &second].into_iter().for_each(write_parts);
    let alone = train(
        &first,
        "alone",
        &format!("{settings} per_device_train_batch_size=2"),
    );
    let alone = alone.succeeds().stderr;
    let both = |output: &str, status: i32, words: &[&str]| {
        let address = free_address();
        let node = |sandbox, node| as_node(command(sandbox, output, &settings), node, &address);
        let leader = Node::start(&first, "node", node(&first, 0));
        assert_eq!(run(&mut node(&second, 1)).code, Some(status));
        leader.ends(status, words)
    };

    let file = "parts/train-1.jsonl";
    let intact = read_text(second.path(file));
    second.write(file, intact.replace("otters", "eels"));
    both("stale", 2, &["give every node the same files"]);

    // A node that read one of the other node's files would fail on it.
    for (sandbox, file) in [(&second, file), (&first, "parts/train-4.jsonl")] {
        sandbox.write(file, "?".repeat(read_text(first.path(file)).len()));
    }
    let about_rows = |line: &&str| line.contains(" rows") && !line.contains("Batch");
    let lines = Vec::from_iter(alone.lines().filter(about_rows));
    assert!(
        lines.iter().any(|line| line.contains("cut to fit")),
        "{alone}"
    );
    both("run", 0, &lines);
    assert_alike(&first, "run", "alone");
}
