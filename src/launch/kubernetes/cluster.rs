//! One namespace of a cluster: installs, finds and removes jobs.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::job::{Job, check_name};
use super::secret::Secret;
use super::{Submission, list, text, tool};

const JOBSETS: &str = "jobsets.jobset.x-k8s.io";

/// A context and a namespace. They are fixed once, whatever `kubectl config` is told meanwhile.
pub struct Cluster {
    /// Its name in the kubeconfig.
    pub context: String,
    /// Where the jobs are.
    pub namespace: String,
}

/// What has a new job's name already.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    /// Nothing.
    None,
    /// A job that has ended, which the new one replaces.
    Ended,
}

impl Cluster {
    /// Checks that the cluster answers and runs JobSets. Each argument defaults to the kubeconfig's.
    pub fn connect(context: Option<&str>, namespace: Option<&str>) -> Result<Self> {
        let mut view = Command::new("kubectl");
        view.args(["config", "view", "--minify"]);
        view.args(context.map(|context| format!("--context={context}")));
        let config = tool::json(&mut view).context("no Kubernetes cluster is configured")?;
        let usual =
            Some(text(&config, "/contexts/0/context/namespace")).filter(|name| !name.is_empty());
        let cluster = Self {
            context: text(&config, "/contexts/0/name").into(),
            namespace: namespace.or(usual).unwrap_or("default").into(),
        };
        let context = &cluster.context;
        match tool::run(&mut cluster.ask(&["get", "--raw=/apis/jobset.x-k8s.io/v1alpha2"])) {
            Ok(_) => Ok(cluster),
            Err(error) if error.to_string().contains("(NotFound)") => bail!(
                "the cluster of context {context} has no JobSet API: install JobSet 0.10 or later \
                 (https://jobset.sigs.k8s.io/docs/installation/)"
            ),
            Err(error) => {
                Err(error.context(format!("cannot reach the cluster of context {context}")))
            }
        }
    }

    pub(super) fn kubectl(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--context", &self.context, "--namespace", &self.namespace]);
        kubectl
    }

    /// A `kubectl` that does not wait for ever.
    fn ask(&self, arguments: &[&str]) -> Command {
        let mut kubectl = self.kubectl();
        kubectl.arg("--request-timeout=20s").args(arguments);
        kubectl
    }

    fn helm(&self, arguments: &[&str]) -> Command {
        let mut helm = Command::new("helm");
        helm.args(arguments);
        helm.args([
            "--kube-context",
            &self.context,
            "--namespace",
            &self.namespace,
        ]);
        helm
    }

    /// The objects of a kind that a `--selector` or a `--field-selector` picks.
    pub(super) fn select(&self, kind: &str, selector: &str) -> Result<Vec<Value>> {
        let found = tool::json(&mut self.ask(&["get", kind, selector]))?;
        Ok(list(&found, "/items").to_vec())
    }

    fn job_set(&self, name: &str) -> Result<Option<Value>> {
        check_name(name)?;
        let set = tool::json(&mut self.ask(&["get", JOBSETS, name, "--ignore-not-found"]))?;
        Ok(Some(set).filter(|set| !set.is_null()))
    }

    /// The job of that name as it is now, if there is one.
    pub(super) fn find(&self, name: &str) -> Result<Option<Job>> {
        (self.job_set(name)?.map(|set| Job::read(self, set))).transpose()
    }

    /// The job of that name as it is now.
    pub fn job(&self, name: &str) -> Result<Job> {
        self.find(name)?.with_context(|| self.no_job(name))
    }

    fn no_job(&self, name: &str) -> String {
        let Self { context, namespace } = self;
        format!(
            "there is no job `{name}` in namespace {namespace} of context {context}; `ft jobs status` lists them"
        )
    }

    /// Every job that the chart has made here.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let sets = self.select(JOBSETS, "--selector=app.kubernetes.io/name=ft")?;
        sets.into_iter().map(|set| Job::read(self, set)).collect()
    }

    /// The status of the Helm release of that name, if there is one. Another chart's is refused.
    fn release(&self, name: &str) -> Result<Option<String>> {
        check_name(name)?;
        let mut helm = self.helm(&["list", "--filter", &format!("^{name}$")]);
        // Unasked, Helm 3 leaves out a release whose installing or removal was cut short.
        let releases =
            tool::json(helm.args(["--deployed", "--failed", "--pending", "--uninstalling"]))?;
        let Some(release) = releases.get(0) else {
            return Ok(None);
        };
        let chart = text(release, "/chart");
        let version = chart.strip_prefix("ft-").unwrap_or_default();
        ensure!(
            version.starts_with(|c: char| c.is_ascii_digit()),
            "`{name}` is a release of the chart {chart}, and not a job of ft's, so it is left alone"
        );
        Ok(Some(text(release, "/status").into()))
    }

    /// What a new job of this name would replace. One that has not ended is refused.
    pub fn earlier(&self, name: &str) -> Result<Earlier> {
        if let Some(job) = self.find(name)? {
            ensure!(
                job.state.is_over(),
                "the job {name} is already there, and is {}. Follow it with `ft jobs logs {name} \
                 --follow`, or end it with `ft jobs cancel {name}`",
                job.state
            );
        }
        Ok(self
            .release(name)?
            .map_or(Earlier::None, |_| Earlier::Ended))
    }

    /// Installs the release and its Secret, or neither.
    pub fn submit(&self, job: &Submission) -> Result<()> {
        let name = &job.name;
        if let Some(gap) = job.gaps().first() {
            bail!("{gap}");
        }
        // Asked again, since the user may have taken long to say yes.
        match self.earlier(name)? {
            Earlier::Ended => self.cancel(name)?,
            Earlier::None => self.remove_secret(name)?,
        }
        if let Err(error) = job.chart.give_to(&mut self.helm(&["install"]), name) {
            // A release that has not failed is somebody else's, who was quicker.
            if self
                .release(name)
                .is_ok_and(|status| status.as_deref() == Some("failed"))
            {
                self.withdraw(name);
            }
            return Err(error.context("the cluster refuses the job"));
        }
        // Last, so that no token is ever in the cluster without a job that owns it.
        let create = || {
            let set = self.job_set(name)?.with_context(|| self.no_job(name))?;
            let mut kubectl = self.ask(&["create", "--filename=-"]);
            tool::feed(&mut kubectl, &job.secret.manifest(&set))
        };
        (create().map(drop).inspect_err(|_| self.withdraw(name)))
            .with_context(|| format!("cannot create the Secret {}", job.secret.name))
    }

    fn withdraw(&self, name: &str) {
        if let Err(error) = self.cancel(name) {
            log::warn!("part of the job is left, so run `ft jobs cancel {name}`: {error:#}");
        }
    }

    /// Removes a job. Its pods get SIGTERM, and so save a checkpoint first.
    pub fn cancel(&self, name: &str) -> Result<()> {
        self.release(name)?.with_context(|| self.no_job(name))?;
        tool::run(&mut self.helm(&["uninstall", name]))?;
        self.remove_secret(name)
    }

    fn remove_secret(&self, name: &str) -> Result<()> {
        let delete = [
            "delete",
            "secrets",
            &Secret::selector(name),
            "--ignore-not-found",
        ];
        tool::run(&mut self.ask(&delete)).map(drop)
    }
}
