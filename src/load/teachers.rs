//! Opens the teachers of a distillation run, and refuses one that cannot teach this student.

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::{
    errors::classify_error,
    open::{open_config, open_model_on},
    vocabulary::model_config,
};
use crate::config::{Settings, TeacherSource, TrainerKind};
use ft_data::{DataParallelShard, Dataset, Example, Tokenizer};
use ft_hub::ModelFiles;
use ft_models::{
    DecoderConfig,
    vision::{Bidirectional, VisionConfig},
};
use ft_runtime::comm::World;

/// The column with which a row picks one of several teachers.
const TEACHER_ID: &str = "teacher_id";

/// A teacher whose config has been read, but not its weights.
pub struct TeacherFiles {
    /// The values of the column `teacher_id` that pick it. There are none if it teaches every row.
    pub ids: Vec<String>,
    /// The settings that load it. None of the student's adapter or quantisation applies.
    pub settings: Settings,
    pub files: ModelFiles,
    /// Where a `debug:` teacher is written.
    _folder: TempDir,
}

impl TeacherFiles {
    /// Opens the run's teachers, of which other trainers have none. Every rank must call it.
    pub fn open_all(settings: &Settings, world: &World) -> Result<Vec<Self>> {
        Self::all(settings, |own, folder| {
            open_model_on(own, folder.path(), world)
        })
    }

    /// Opens only the teachers' configs, for planning.
    pub fn open_configs(settings: &Settings) -> Result<Vec<Self>> {
        Self::all(settings, |own, _| open_config(own, false))
    }

    fn all(
        settings: &Settings,
        open: impl Fn(&Settings, &TempDir) -> Result<ModelFiles>,
    ) -> Result<Vec<Self>> {
        let mut teachers: Vec<(TeacherSource, Self)> = Vec::new();
        if settings.trainer != TrainerKind::Distillation {
            return Ok(Vec::new());
        }
        for mut source in settings.teachers().map_err(classify_error)? {
            let id = source.id.take();
            // A model that several ids name is loaded once.
            if let Some((_, same)) = teachers.iter_mut().find(|it| it.0 == source) {
                same.ids.extend(id);
                continue;
            }
            let own = Settings {
                model_name_or_path: source.name_or_path.clone(),
                model_revision: source.revision.clone(),
                dtype: source.dtype,
                bf16: settings.bf16,
                use_peft: false,
                // With the student's seed, a `debug:` teacher could be the student itself.
                seed: settings.seed.wrapping_add(1),
                ..Settings::default()
            };
            let _folder = TempDir::new()?;
            let files = || {
                ensure!(
                    own.scratch_shape().is_none(),
                    "it has no weights: name a trained model"
                );
                open(&own, &_folder)
            };
            let teacher = Self {
                ids: Vec::from_iter(id),
                files: blame(&own, files())?,
                settings: own,
                _folder,
            };
            teachers.push((source, teacher));
        }
        Ok(teachers.into_iter().map(|it| it.1).collect())
    }

    /// Says in an error that it is about this teacher.
    pub(super) fn blame<T>(&self, result: Result<T>) -> Result<T> {
        blame(&self.settings, result)
    }

    /// Refuses a teacher that would not read the student's tokens, lengths or images as the student
    /// does. `student` has its final vocabulary size.
    pub(super) fn check(
        &self,
        settings: &Settings,
        (student, tokenizer): (&DecoderConfig, &Tokenizer),
        splits: &[&Dataset],
    ) -> Result<()> {
        let check = || {
            let config = model_config(&self.files)?;
            let own = Tokenizer::load(&self.files, None, None)
                .context("cannot load its tokenizer, to compare it with the student's")?;
            check_tokens([student, &config], [tokenizer, &own])?;
            let prompt = splits.iter().map(|split| split.longest_example()).max();
            let prompt = prompt.unwrap_or(0);
            let completion = settings.max_completion_length.unwrap_or(usize::MAX);
            let longest = prompt.saturating_add(completion).min(student.context);
            ensure!(
                longest <= config.context,
                "its context is {} tokens, and the longest prompt, of {prompt}, may reach {longest} \
                 with its completion: lower max_completion_length, or drop long prompts with max_length",
                config.context
            );
            if splits.iter().any(|split| split.counts().most_images > 0) {
                check_images([student, &config], [tokenizer, &own])?;
            }
            Ok(())
        };
        self.blame(check())
    }
}

fn blame<T>(teacher: &Settings, result: Result<T>) -> Result<T> {
    let name = &teacher.model_name_or_path;
    (result
        .with_context(|| format!("cannot use the teacher `{name}` (teacher_model_name_or_path)")))
    .map_err(classify_error)
}

/// Refuses a teacher for which an id that the student can sample stands for another token. Each pair
/// holds the student's, and then the teacher's.
fn check_tokens(
    [student, teacher]: [&DecoderConfig; 2],
    tokenizers: [&Tokenizer; 2],
) -> Result<()> {
    const REMEDY: &str = "Distillation compares the two models' probabilities token by token, so \
                          use a teacher with the student's tokenizer";
    let [ours, theirs] = [(student, tokenizers[0]), (teacher, tokenizers[1])]
        .map(|(config, tokenizer)| tokenizer.vocabulary().min(config.vocab_size));
    for id in 0..ours as u32 {
        let [own, other] = tokenizers.map(|tokenizer| tokenizer.token(id));
        match (own, other.filter(|_| (id as usize) < theirs)) {
            (Some(own), None) => bail!(
                "it lacks the student's token {id}, {own:?}. {REMEDY}, and add no tokens to the student"
            ),
            (Some(own), Some(other)) if own != other => {
                bail!("its token {id} is {other:?}, and the student's is {own:?}. {REMEDY}")
            }
            _ => {}
        }
    }
    // Special tokens are often added to a model's family later, in rows that were padding.
    let added = tokenizers[1].added_tokens();
    let extra = ours as u32..theirs as u32;
    if let Some(id) = extra.clone().find(|id| !added.contains_key(id)) {
        let token = tokenizers[1].token(id).unwrap_or_default();
        bail!("the student lacks its token {id}, {token:?}. {REMEDY}");
    }
    if !extra.is_empty() {
        log::warn!(
            "the student lacks the teacher's {}, and so cannot learn to write that",
            tokenizers[1].list(&extra.collect())
        );
    }
    Ok(())
}

/// Refuses a teacher that cannot take the pixels and the placeholders that the student's processor makes.
fn check_images(configs: [&DecoderConfig; 2], tokenizers: [&Tokenizer; 2]) -> Result<()> {
    let [Some(ours), Some(theirs)] = configs.map(|config| config.vision.as_ref()) else {
        bail!("the prompts have images, and it reads none: use a vision-language teacher");
    };
    let normalization = |side: usize| {
        let processor = tokenizers[side].processor()?;
        anyhow::Ok(processor.map(|it| it.normalization()))
    };
    let geometry = |it: &VisionConfig| (it.tower.patch_size, it.pooling, it.fixed_size);
    let is_causal = |it: &VisionConfig| it.bidirectional == Bidirectional::None;
    let differences = [
        (geometry(ours) != geometry(theirs), "image or patch size"),
        (ours.image_token != theirs.image_token, "image token"),
        (
            normalization(0)? != normalization(1)?,
            "pixel normalisation",
        ),
        // The student's processor marks no runs that attend both ways, if the student has none.
        (
            is_causal(ours) && !is_causal(theirs),
            "attention mask over an image",
        ),
    ];
    if let Some((_, what)) = differences.iter().find(|it| it.0) {
        bail!(
            "its {what} is not the student's, and both read the images that the student's \
             processor makes: use a teacher of the student's family"
        );
    }
    Ok(())
}

/// The index among `ids` of the teacher that a prompt's row names.
pub fn teacher_id_of<'a>(example: &Example, ids: impl Iterator<Item = &'a str>) -> Result<usize> {
    let row: serde_json::Value = serde_json::from_str(example.label.prompt_row().unwrap_or("{}"))?;
    let (ids, origin) = (Vec::from_iter(ids), &example.origin);
    let named = match &row[TEACHER_ID] {
        serde_json::Value::Null => bail!(
            "{origin} has no `{TEACHER_ID}`, which must pick one of the teachers {ids:?} of \
             teacher_model_name_or_path"
        ),
        serde_json::Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    (ids.iter().position(|id| *id == named)).with_context(|| {
        format!(
            "{origin} has the `{TEACHER_ID}` {named:?}, and teacher_model_name_or_path has only {ids:?}"
        )
    })
}

/// With several teachers, refuses a row that picks none of them.
pub(super) fn check_ids<'a>(
    teachers: impl Iterator<Item = &'a TeacherFiles> + Clone,
    splits: &[&Dataset],
) -> Result<()> {
    let ids = teachers.flat_map(|it| &it.ids).map(String::as_str);
    if ids.clone().next().is_none() {
        return Ok(());
    }
    for &split in splits {
        for example in split.clone().shard(DataParallelShard::ALL).examples() {
            teacher_id_of(&example?, ids.clone()).map_err(classify_error)?;
        }
    }
    Ok(())
}
