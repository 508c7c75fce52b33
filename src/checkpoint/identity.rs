//! What makes two starts the same run: their settings, base model and tokens.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::base_model::{WeightHashes, sampled_fingerprint};
use crate::config::{CriticalSettings, Settings};
use ft_config::BadConfig;
use ft_data::{Data, Dataset, ShardHash};
use ft_hub::ModelFiles;
use ft_runtime::comm::World;

/// The version of the rules by which rows become tokens and labels. Raise it with any change that
/// alters the tokens or labels of some row.
const LABEL_RULES: u32 = 1;
const REMEDY: &str =
    "To go on with that run, undo the change; for a new one, name another output_dir";
const RELABELLED: &str = "An earlier version of ft began it, and this one may label the same rows \
    differently (see CHANGELOG.md). If the data is unchanged, add resume_relabelled=true to go on \
    from its checkpoint with the corrected labels, or name another output_dir to train on them from \
    the start. If the data has changed, undo that";

/// Everything that determines a run's result. A start may resume a run only if the two agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunIdentity {
    settings: CriticalSettings,
    /// The number of data-parallel replicas that the batch in `settings` is counted over.
    #[serde(default = "one")]
    replicas: usize,
    /// The base model, and any adapter that training began from.
    model: Vec<String>,
    /// The starting adapter's alpha, rsLoRA and dropout settings. Early runs did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    adapter: Option<String>,
    /// What identifies the teachers of a distillation run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    teachers: Option<String>,
    /// Hashes of the starting weights, which are unset until the weights are loaded.
    #[serde(default)]
    pub weights: WeightHashes,
    /// The date that a chat template's `strftime_now` prints. Early runs did not record it.
    #[serde(default)]
    template_date: Option<String>,
    /// The [`LABEL_RULES`] that made the tokens. Early runs have 0.
    #[serde(default)]
    label_rules: u32,
    /// The setting `resume_relabelled`. It applies to one start, so it is not stored.
    #[serde(skip)]
    accepts_relabelling: bool,
    train: SplitFingerprint,
    /// The held-out split, recorded only if evaluations pick the best model or stop the run early.
    eval: Option<SplitFingerprint>,
    /// The number of steps that the whole run is planned to take.
    pub total_steps: usize,
}

fn one() -> usize {
    1
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SplitFingerprint {
    rows: u64,
    tokens: u64,
    /// A hash of every row or, for token shards, of samples.
    fingerprint: String,
    /// A hash of every byte of the token shards. Early runs did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shards: Option<ShardHash>,
}

impl RunIdentity {
    /// Describes the run that is about to start. This is a collective: every rank must call it. It
    /// reads a few megabytes of a local model, and all local token shards. `settings` are those [of
    /// the whole job](Settings::for_whole_job) of `replicas` devices.
    pub fn new(
        settings: &Settings,
        replicas: usize,
        files: &ModelFiles,
        data: &Data,
        total_steps: usize,
        world: &World,
    ) -> Result<Self> {
        let model = Self::name_model(settings, files)?;
        let adapter = describe_adapter(files);
        let ranked = settings.ranking().and(data.eval.as_ref());
        Ok(Self {
            settings: settings.critical(),
            replicas,
            model,
            adapter,
            teachers: None,
            weights: WeightHashes::default(),
            template_date: settings.data.template_date.map(|date| date.to_string()),
            label_rules: LABEL_RULES,
            accepts_relabelling: settings.resume_relabelled,
            train: SplitFingerprint::of(&data.train, world)?,
            eval: ranked
                .map(|split| SplitFingerprint::of(split, world))
                .transpose()?,
            total_steps,
        })
    }

    /// Adds a teacher of a distillation run: the `ids` that pick it, its settings and its files.
    pub fn add_teacher(
        &mut self,
        ids: &[String],
        settings: &Settings,
        files: &ModelFiles,
    ) -> Result<()> {
        let mut parts = Self::name_model(settings, files)?;
        parts.extend(describe_adapter(files));
        let picked = (!ids.is_empty()).then(|| format!(" for {ids:?}"));
        let own = parts.join(" with ") + &picked.unwrap_or_default();
        let all = Vec::from_iter(self.teachers.take().into_iter().chain([own]));
        self.teachers = Some(all.join(", and "));
        Ok(())
    }

    /// What identifies the model that a run starts from: its base, and any adapter.
    pub fn name_model(settings: &Settings, files: &ModelFiles) -> Result<Vec<String>> {
        let mut model = vec![match files.commit() {
            Some(commit) => format!("{} at revision {commit}", files.name()),
            None if files.is_fresh() => format!(
                "a fresh model whose config has fingerprint {:016x}",
                xxh3_64(files.config()?.to_string().as_bytes())
            ),
            None => sampled_fingerprint(Path::new(&files.name()))?,
        }];
        let start = &settings.model_name_or_path;
        match files.adapter() {
            Some(_) if Path::new(start).is_dir() => {
                model.push(sampled_fingerprint(Path::new(start))?)
            }
            Some(_) => model.push(start.clone()),
            None => {}
        }
        Ok(model)
    }

    /// Describes the model and the data. Ranks compare this text to detect that their files differ.
    pub fn sources(&self, data: &Data) -> String {
        let eval = (data.eval.as_ref())
            .map(|eval| format!(", with {} held out", SplitFingerprint::counted(eval)));
        let teachers = (self.teachers.as_ref()).map(|it| format!(", the teacher of {it},"));
        let model = self.model.join(" with ") + &teachers.unwrap_or_default();
        format!(
            "the model of {model} and {}{}",
            self.train,
            eval.unwrap_or_default()
        )
    }

    /// The number of replicas that this run began with, if `settings` give the same batch with it.
    pub(super) fn replicas_for(&self, settings: &Settings) -> Option<usize> {
        let is_same = (self.settings).has_batch_of(&settings.for_whole_job(self.replicas));
        is_same.then_some(self.replicas)
    }

    /// Fails if `settings` would alter this run's result. It can be called before anything is
    /// loaded.
    pub(super) fn check_same_settings(&self, settings: &CriticalSettings) -> Result<()> {
        let changes = self.settings.decisive_changes(settings);
        ensure!(
            changes.is_empty(),
            BadConfig::mark(anyhow!(
                "it holds a run with other settings:\n  {}\n{REMEDY}",
                changes.join("\n  ")
            ))
        );
        Ok(())
    }

    /// Fails unless `now` is this same run, or this run made longer.
    pub(super) fn check_same_run(&self, now: &Self) -> Result<()> {
        self.check_same_settings(&now.settings)?;
        let other_data = self.other_data(now);
        let may_be_relabelled = other_data.is_some()
            && self.label_rules < now.label_rules
            && now.train.shards.is_none();
        let (what, [before, after], remedy) = match (self.other_model(now), other_data) {
            (Some((what, values)), _) => (what, values, REMEDY),
            // New labelling rules may drop different rows, so a shorter run is accepted too.
            _ if may_be_relabelled && now.accepts_relabelling => return Ok(()),
            (_, Some((what, values))) if may_be_relabelled => (what, values, RELABELLED),
            (_, Some((what, values))) => (what, values, REMEDY),
            _ if self.total_steps > now.total_steps => (
                "that is longer, and a run can only be lengthened",
                [self, now].map(|run| format!("{} steps", run.total_steps)),
                REMEDY,
            ),
            _ => return Ok(()),
        };
        let mut lines = vec![format!("it was {before}, and is now {after}")];
        lines.extend(self.settings.source_changes(&now.settings));
        let dates = changed(&self.template_date, &now.template_date);
        lines.extend(dates.map(|[was, is]| format!("template_date was {was}, and is now {is}")));
        let lines = lines.join("\n  ");
        Err(BadConfig::mark(anyhow!(
            "it holds a run {what}:\n  {lines}\n{remedy}"
        )))
    }

    /// Names what differs in the model, with its old value and its new one.
    fn other_model(&self, now: &Self) -> Option<(&'static str, [String; 2])> {
        let hashed = |hashes: [String; 2]| hashes.map(|hash| format!("weights with hash {hash}"));
        let names = [self, now].map(|run| run.model.join(" with "));
        let base = (self.model != now.model).then_some(names);
        let base = base.or(changed(&self.weights.base, &now.weights.base).map(hashed));
        let adapter = changed(&self.weights.adapter, &now.weights.adapter).map(hashed);
        let config = changed(&self.adapter, &now.adapter);
        let teachers = changed(&self.teachers, &now.teachers).or(changed(
            &self.weights.teachers,
            &now.weights.teachers,
        )
        .map(hashed));
        (base.map(|it| ("of another model", it)))
            .or(teachers.map(|it| ("with another teacher", it)))
            .or(adapter.map(|it| ("from another adapter", it)))
            .or(config.map(|it| ("from an adapter with another config", it)))
    }

    /// Names the data split that differs, with its old fingerprint and its new one.
    fn other_data(&self, now: &Self) -> Option<(&'static str, [String; 2])> {
        let (what, splits) = match self.other_eval(now) {
            _ if self.train.differs_from(&now.train) => {
                ("on other data", [&self.train, &now.train])
            }
            eval => ("that was judged on other held-out data", eval?),
        };
        Some((what, splits.map(SplitFingerprint::to_string)))
    }

    fn other_eval<'a>(&'a self, now: &'a Self) -> Option<[&'a SplitFingerprint; 2]> {
        let (before, after) = self.eval.as_ref().zip(now.eval.as_ref())?;
        before.differs_from(after).then_some([before, after])
    }

    /// Whether `now` has the same held-out data, so that the two runs' evaluations are comparable.
    pub(super) fn has_eval_data_of(&self, now: &Self) -> bool {
        self.other_eval(now).is_none()
    }

    /// Whether this run trained on the same tokens and labels as `data` has.
    pub fn trained_on(&self, data: &Data) -> bool {
        !self
            .train
            .differs_from(&SplitFingerprint::counted(&data.train))
    }

    /// The date that the run's chat templates printed, if it was recorded.
    pub(super) fn date(&self) -> Option<DateTime> {
        self.template_date.as_ref()?.parse().ok()
    }
}

impl SplitFingerprint {
    /// Fingerprints a split. Every rank must call it, since each hashes a share of any token
    /// shards.
    fn of(split: &Dataset, world: &World) -> Result<Self> {
        let shares = world.all_gather_object(split.shard_hash(world.rank(), world.size())?)?;
        Ok(Self {
            shards: shares.into_iter().flatten().reduce(ShardHash::join),
            ..Self::counted(split)
        })
    }

    fn counted(split: &Dataset) -> Self {
        Self {
            rows: split.rows(),
            tokens: split.counts().tokens,
            fingerprint: format!("{:016x}", split.counts().fingerprint),
            shards: None,
        }
    }

    fn differs_from(&self, now: &Self) -> bool {
        let shards = self.shards.as_ref().zip(now.shards.as_ref());
        (self.rows, self.tokens, &self.fingerprint) != (now.rows, now.tokens, &now.fingerprint)
            || shards.is_some_and(|(before, after)| before.differs_from(after))
    }
}

impl std::fmt::Display for SplitFingerprint {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self {
            rows,
            tokens,
            fingerprint,
            shards,
        } = self;
        write!(
            f,
            "{rows} rows of {tokens} tokens with fingerprint {fingerprint}"
        )?;
        shards.iter().try_for_each(|hash| write!(f, " in {hash}"))
    }
}

/// The settings of a model's adapter that its weights do not show.
fn describe_adapter(files: &ModelFiles) -> Option<String> {
    let config = files.adapter()?.lora().to_json("", None);
    let keys = ["lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout"];
    Some(keys.map(|key| format!("{key}={}", config[key])).join(" "))
}

/// The old and the new value, if both were recorded and they differ.
fn changed(before: &Option<String>, after: &Option<String>) -> Option<[String; 2]> {
    let (before, after) = before.clone().zip(after.clone())?;
    (before != after).then_some([before, after])
}
