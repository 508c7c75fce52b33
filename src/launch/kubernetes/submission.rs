//! Turns a run's settings into a job that is ready to install.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::chart::{HelmChart, RenderedJob};
use super::files::{self, FileBundle};
use super::model_access;
use super::name::{check_name, name_for};
use super::secret::{HUB_TOKEN, KubeSecret};
use crate::config::Settings;

/// Stands in a dry run's manifests for an image or an `output_dir` that the user has not given.
const PLACEHOLDER: &str = "PLACEHOLDER";

/// Where and how to run a job. What is unset is left to `values`, and then to the chart.
#[derive(Default)]
pub struct JobOptions {
    /// The job's name, which by default is derived from `output_dir`.
    pub name: Option<String>,
    /// The name of one of the chart's node pools, or a TPU slice.
    pub accelerator: Option<String>,
    /// The number of nodes, over all TPU slices.
    pub nodes: Option<usize>,
    /// The number of TPU slices, as an alternative to `nodes`.
    pub slices: Option<usize>,
    /// Devices on each node.
    pub devices: Option<usize>,
    /// The pods' container image, which defaults to `FT_IMAGE`.
    pub image: Option<String>,
    /// The Kueue LocalQueue that admits the job.
    pub queue: Option<String>,
    /// The pods' service account.
    pub service_account: Option<String>,
    /// The buckets and volume claims to mount in the pods.
    pub mounts: Vec<Mount>,
    /// The names of variables to send in the Secret.
    pub variables: Vec<String>,
    /// The Helm values files that `--values` names.
    pub values: Vec<PathBuf>,
    /// Arguments of `helm --set`.
    pub assignments: Vec<String>,
    /// Whether this is a `--debug` run, whose tiny model makes the CPU the default accelerator.
    pub is_debug: bool,
    /// Whether the job measures its links with `ft doctor`, and so opens no model and writes nothing.
    pub is_doctor: bool,
}

/// A bucket or a volume claim to mount in the pods, written `gs://BUCKET:/PATH` or `CLAIM:/PATH`.
#[derive(Clone, PartialEq)]
pub struct Mount {
    source: String,
    path: String,
}

/// A job that has been checked as far as it can be without a cluster.
pub struct Submission {
    /// The name of the job's Helm release and JobSet.
    pub name: String,
    pub(super) chart: HelmChart,
    pub(super) secret: KubeSecret,
    rendered: RenderedJob,
    manifests: String,
    /// The run's settings, with paths rewritten to those in the pods. `ft doctor` has no run.
    settings: Option<Settings>,
    /// The settings whose files travel with the job, as `key=path`.
    sent: Vec<String>,
    /// One message for each placeholder in the manifests.
    gaps: Vec<String>,
}

impl FromStr for Mount {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_source = |source: &str| {
            let name = source.strip_prefix("gs://").unwrap_or(source);
            !name.is_empty() && !name.contains(['/', ':'])
        };
        match text.rsplit_once(":/") {
            Some((source, path)) if is_source(source) && !path.starts_with('/') => Ok(Self {
                source: source.into(),
                path: format!("/{path}"),
            }),
            _ => bail!(
                "write gs://BUCKET:/PATH for a whole bucket, or CLAIM:/PATH for a volume claim"
            ),
        }
    }
}

impl JobOptions {
    /// The image that `FT_IMAGE` names.
    pub fn usual_image() -> Option<String> {
        std::env::var("FT_IMAGE")
            .ok()
            .filter(|image| !image.is_empty())
    }

    fn chart(&self, secret: &KubeSecret) -> HelmChart {
        let (mut buckets, mut claims) = (Vec::new(), Vec::new());
        for Mount { source, path } in &self.mounts {
            match source.strip_prefix("gs://") {
                Some(bucket) => buckets.push(json!({"bucketName": bucket, "mountPath": path})),
                None => claims.push(json!({"claimName": source, "mountPath": path})),
            }
        }
        let mut values = without_unset(json!({
            "accelerator": self.accelerator,
            "queue": self.queue,
            "volumes": without_unset(json!({"gcsMounts": buckets, "pvcMounts": claims})),
            "workload": without_unset(json!({
                "image": self.image,
                "devices": self.devices,
                "serviceAccountName": self.service_account,
                "secretName": secret.name,
                "secretKeys": secret.keys(),
            })),
        }));
        if self.is_doctor {
            values["workload"]["doctor"] = true.into();
            // A fault that it finds would only be found again.
            values["workload"]["max_workload_restarts"] = 0.into();
        }
        if self.nodes.or(self.slices).is_some() {
            // A size on the command line replaces any in `--values`, so the other keys are nulled.
            let size = [
                ("gpus", None),
                ("nodes", self.nodes),
                ("slices", self.slices),
            ];
            for (key, count) in size {
                values["workload"][key] = count.into();
            }
        }
        HelmChart {
            defaults: without_unset(json!({
                "accelerator": self.is_debug.then_some("cpu"),
                "workload": {"image": Self::usual_image().unwrap_or(PLACEHOLDER.into())},
            })),
            files: self.values.clone(),
            values,
            assignments: self.assignments.clone(),
        }
    }
}

/// Removes nulls and empty lists from a mapping, since to Helm they mean "remove the default".
fn without_unset(mut mapping: Value) -> Value {
    if let Some(entries) = mapping.as_object_mut() {
        entries.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    mapping
}

impl Submission {
    /// Checks the options against the chart, and packs the local files that the settings name.
    pub fn new(options: &JobOptions, mut settings: Settings) -> Result<Self> {
        let is_doctor = options.is_doctor;
        let name = options.name.clone().unwrap_or_else(|| match is_doctor {
            true => "ft-doctor".into(),
            false => name_for(&settings.output_dir),
        });
        check_name(&name)?;
        let secret = KubeSecret::new(&name, &options.variables)?;
        let mut chart = options.chart(&secret);

        // The chart is first rendered with a placeholder config, since the real config depends on
        // the mounts, and only Helm can tell which mounts the user's values add.
        let placeholder = format!("gs://{PLACEHOLDER}/{name}");
        chart.values["workload_config"] = format!("output_dir: {placeholder}").into();
        let rendered = chart.render(&name)?;
        ensure!(
            rendered.secret == secret.name,
            "ft makes the job's Secret, so workload.secretName cannot be set: to use a key of \
             another Secret, give an entry of workload.envs a `valueFrom`"
        );

        settings.mesh(rendered.devices)?;

        let mut gaps = Vec::new();
        if !is_doctor && !files::is_reachable(&settings.output_dir, &rendered.durable) {
            gaps.push(nowhere_to_write(&settings.output_dir, &rendered.durable));
            settings.output_dir = placeholder.into();
        }
        if rendered.image == PLACEHOLDER {
            gaps.push(
                "no image is named: build one with a Dockerfile in scripts/docker, push it, and \
                 give it as --image IMAGE or in FT_IMAGE"
                    .into(),
            );
        }

        let bundle = FileBundle::gather(&mut settings, &rendered.durable)?;
        if let Some(archive) = bundle.pack()? {
            chart.values["workload_files"] = BASE64_STANDARD.encode(archive).into();
        }
        chart.values["workload_config"] = settings.to_yaml()?.into();
        Ok(Self {
            manifests: chart.manifests(&name)?,
            name,
            chart,
            secret,
            sent: bundle.named,
            rendered,
            settings: (!is_doctor).then_some(settings),
            gaps,
        })
    }

    /// What the user must still give before the job can be submitted, each with its remedy.
    pub fn gaps(&self) -> &[String] {
        &self.gaps
    }

    /// Fails if the Hub says that it would not give the pods their model.
    pub fn check_model(&self) -> Result<()> {
        let check = |settings| model_access::check(settings, &self.rendered, &self.secret);
        self.settings.as_ref().map_or(Ok(()), check)
    }

    /// The manifests for `--dry-run`, headed by comments on the Secret and on any placeholders.
    pub fn manifests(&self) -> String {
        let mut notes = vec![format!(
            "Not shown: the Secret {}, with {}.",
            self.secret.name,
            self.secret.keys().join(", ")
        )];
        notes.extend(
            (self.gaps.iter()).map(|gap| format!("{PLACEHOLDER} stands below, since {gap}.")),
        );
        let comments = notes
            .iter()
            .map(|note| format!("# {}\n", note.replace(char::is_control, " ")));
        comments.collect::<String>() + &self.manifests
    }

    /// Rows of label and value, which the user confirms before the job is submitted.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let keys = self.secret.keys();
        let remark = match keys.contains(&HUB_TOKEN) {
            true => "",
            false => " (HF_TOKEN is not set, so no gated models)",
        };
        let output = (self.settings.as_ref()).map(|it| it.output_dir.display().to_string());
        let mut rows = vec![
            ("Job", self.name.clone()),
            ("Size", self.rendered.size.clone()),
            ("Queue", self.rendered.queue.clone()),
            ("Image", self.rendered.image.clone()),
            ("Output", output.unwrap_or_default()),
            ("Files", self.sent.join(", ")),
            ("Secret", keys.join(", ") + remark),
        ];
        rows.retain(|(_, text)| !text.is_empty());
        rows
    }
}

fn nowhere_to_write(output_dir: &Path, durable: &[PathBuf]) -> String {
    let mounted = match durable.first() {
        Some(mount) => format!("under {}", mount.display()),
        None => "under a --mount".into(),
    };
    format!(
        "the job has nowhere durable to write, as output_dir={} would go with its pod: set \
         output_dir to gs://BUCKET/FOLDER, to s3://BUCKET/FOLDER, or to a folder {mounted}",
        output_dir.display()
    )
}
