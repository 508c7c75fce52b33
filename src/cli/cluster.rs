//! Submits a job to Kubernetes or Slurm, when `--nodes N` is given outside a running job.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};

use super::jobs::KubeContextArgs;
use super::output::{print, print_data};
use crate::config::Settings;
use crate::launch::kubernetes::{JobOptions, LogLine, Mount, Submission, follow_log};
use crate::launch::slurm;
use crate::report::escape_controls;

const NO_CLUSTER_HINT: &str =
    "To run on a cluster, make it kubectl's context or give --context. Without one:
  --local    runs the nodes as processes on this machine
  --dry-run  prints the manifests
Inside a pod or a Slurm allocation, the same command joins that job";

/// The number of nodes, and of devices per node, that the user asked for.
#[derive(Clone, Copy)]
pub(super) struct JobSize {
    pub nodes: Option<usize>,
    pub devices: Option<usize>,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Cluster")]
pub(super) struct ClusterArgs {
    /// The pods' container image. Defaults to $FT_IMAGE
    #[arg(long)]
    image: Option<String>,

    /// a4 (the default; cpu with --debug), a3-ultra, a3-mega, a3-high, gpu, cpu, or a TPU slice such as tpu-v5litepod-2x4
    #[arg(long, value_name = "NAME")]
    accelerator: Option<String>,

    /// TPU slices, in place of --nodes
    #[arg(long, value_name = "N", conflicts_with = "nodes")]
    slices: Option<NonZeroUsize>,

    /// Mount a bucket, as gs://BUCKET:/PATH, or a volume claim, as CLAIM:/PATH
    #[arg(long, value_name = "SOURCE:PATH")]
    mount: Vec<Mount>,

    /// Send an environment variable to the pods, in the job's Secret. HF_TOKEN is always sent
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    env: Vec<String>,

    /// Wait in this Kueue queue
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,

    /// The pods' Kubernetes service account
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,

    /// The job's name. By default it is derived from output_dir
    #[arg(long = "name", id = "job_name", value_name = "NAME")]
    name: Option<String>,

    /// A file of Helm values for the chart, as for `helm --values`
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,

    /// One Helm value for the chart, as for `helm --set`
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// Submit without asking
    #[arg(long, short)]
    yes: bool,

    /// Print the job's name and return, once it is submitted
    #[arg(long)]
    detach: bool,

    #[command(flatten)]
    kube: KubeContextArgs,
}

impl ClusterArgs {
    /// Whether the job should go to a cluster. `--nodes 1` with no image runs on this machine, and
    /// so does a dry run inside a Slurm allocation, since Slurm has no manifests to print.
    pub fn wants_cluster(&self, size: JobSize, dry_run: bool) -> bool {
        let by_nodes = |nodes| match dry_run {
            true => !slurm::has_allocation(),
            false => nodes > 1 || JobOptions::usual_image().is_some(),
        };
        self.has_kubernetes_flags() || size.nodes.is_some_and(by_nodes)
    }

    /// Whether any Kubernetes-only flag is given. `--yes` does not count.
    fn has_kubernetes_flags(&self) -> bool {
        let answered = Self {
            yes: self.yes,
            ..Self::default()
        };
        *self != answered
    }

    pub fn options(&self, size: JobSize) -> JobOptions {
        JobOptions {
            name: self.name.clone(),
            accelerator: self.accelerator.clone(),
            nodes: size.nodes,
            slices: self.slices.map(NonZeroUsize::get),
            devices: size.devices,
            image: self.image.clone(),
            queue: self.queue.clone(),
            service_account: self.service_account.clone(),
            mounts: self.mount.clone(),
            variables: self.env.clone(),
            values: self.values.clone(),
            assignments: self.set.clone(),
            ..JobOptions::default()
        }
    }

    pub fn run(&self, options: &JobOptions, settings: Settings, dry_run: bool) -> Result<()> {
        if dry_run {
            let job = Submission::new(options, settings)?;
            job.gaps().iter().for_each(|gap| log::warn!("{gap}"));
            return print_data(job.manifests());
        }
        match options.nodes {
            Some(nodes) if slurm::has_allocation() && !self.has_kubernetes_flags() => {
                slurm::exec_srun(nodes)
            }
            _ => self.submit(options, settings),
        }
    }

    fn submit(&self, options: &JobOptions, settings: Settings) -> Result<()> {
        let job = Submission::new(options, settings);
        let cluster = self.kube.connect().map_err(|error| {
            let faults = job.as_ref().map_or_else(
                |fault| vec![format!("{fault:#}")],
                |job| job.gaps().to_vec(),
            );
            let also: String = faults
                .iter()
                .map(|fault| format!("\nAlso, {fault}"))
                .collect();
            anyhow!("{error:#}\n{NO_CLUSTER_HINT}{also}")
        })?;
        let job = job?;
        ensure!(job.gaps().is_empty(), "{}", job.gaps().join("\nAlso, "));
        job.check_model()?;

        let (name, flags) = (&job.name, self.kube.flags());
        let mut rows = vec![
            ("Context", cluster.kube.name.clone()),
            ("Namespace", cluster.kube.namespace.clone()),
        ];
        rows.extend(job.summary());
        if cluster.would_replace(name)? {
            rows.push(("Replaces", "an ended job of that name, with its log".into()));
        }
        rows.iter()
            .for_each(|(label, text)| log::info!("{label:11}{text}"));
        if !self.yes {
            confirm()?;
        }

        cluster.submit(&job)?;
        if self.detach {
            log::info!("Submitted. To follow it: ft jobs logs {name} --follow{flags}");
            return print(format_args!("{name}\n"));
        }
        log::info!("Submitted. Ctrl-C leaves it running; to end it: ft jobs cancel {name}{flags}");
        follow_log(&cluster, name, 0, &mut |line| match line {
            LogLine::Result(text) => print(text),
            LogLine::Progress(text) => {
                // A closed standard error must not end the command, so write errors are ignored.
                let _ = io::stderr().write_all(escape_controls(text).as_bytes());
                Ok(())
            }
        })
    }
}

fn confirm() -> Result<()> {
    write!(io::stderr(), "Submit? [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 {
        writeln!(io::stderr())?;
    }
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "nothing was submitted. Answer y, or give --yes"
    );
    Ok(())
}
