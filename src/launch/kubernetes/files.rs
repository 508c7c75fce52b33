//! The local files that a run's settings name, which travel with the job if they are small.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use flate2::{Compression, write::GzEncoder};
use glob::Pattern;
use image::ImageFormat;
use serde_json::Value;

use super::python_modules;
use crate::{
    config::{Settings, Teachers},
    rewards::Rewards,
};
use ft_data::{
    DataFiles,
    source::{DataSource, SourceSpec},
};
use ft_hub::RepoId;

/// Helm stores a release in one Secret of at most 1 MiB, which holds the archive twice, in base64.
const MAX_ARCHIVE: ByteSize = ByteSize::kib(300);
/// Files larger than this in total cannot compress to the archive's limit, so they are not read.
const MAX_CONTENT: ByteSize = ByteSize::mib(16);
const MAX_FILES: usize = 2000;
/// Where files from outside the current folder go, relative to the pod's working folder.
const OUTSIDE: &str = "./sent";
const WHERE_TO_PUT: &str = "copy it to a bucket or a volume claim, give that as --mount \
    gs://BUCKET:/data or --mount CLAIM:/data, and name it by its path there; or push it to the Hub";

/// Whether `path` is a URL or lies under a mount, so that a pod reaches it and it outlasts the pod.
pub(super) fn is_reachable(path: &Path, mounts: &[PathBuf]) -> bool {
    let is_mounted = |path: PathBuf| mounts.iter().any(|mount| path.starts_with(mount));
    path.to_string_lossy().contains("://") || normalize(path).is_some_and(is_mounted)
}

/// The path with `.` and `..` resolved, or `None` if it climbs above its start.
fn normalize(path: &Path) -> Option<PathBuf> {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => normal.pop().then_some(())?,
            _ => normal.push(part),
        }
    }
    Some(normal)
}

fn hidden_parts(path: &Path) -> usize {
    let is_hidden = |part: &Component| match part {
        Component::Normal(name) => name.as_encoded_bytes().starts_with(b"."),
        _ => false,
    };
    path.components().filter(is_hidden).count()
}

/// The path in the pod of a local file. The pod's working folder mirrors the current folder.
fn path_in_pod(path: &Path) -> Result<PathBuf> {
    if let Some(inside) = normalize(path).filter(|path| path.is_relative()) {
        return Ok(Path::new(".").join(inside));
    }
    let whole = normalize(&std::path::absolute(path)?).unwrap_or_default();
    let names = whole
        .components()
        .filter(|part| matches!(part, Component::Normal(_)));
    Ok(Path::new(OUTSIDE).join(names.collect::<PathBuf>()))
}

/// The local files to send with a job.
pub(super) struct FileBundle<'a> {
    mounts: &'a [PathBuf],
    /// Each file's local path, by its path in the pod.
    files: BTreeMap<PathBuf, PathBuf>,
    bytes: u64,
    /// The settings that named the files, as `key=path`.
    pub named: Vec<String>,
}

impl<'a> FileBundle<'a> {
    /// Finds the local files that `settings` name, and rewrites those settings to the pod's paths.
    pub fn gather(settings: &mut Settings, mounts: &'a [PathBuf]) -> Result<Self> {
        let mut bundle = Self {
            mounts,
            files: BTreeMap::new(),
            bytes: 0,
            named: Vec::new(),
        };
        let data = &mut settings.data;
        (data.dataset_name.iter_mut()).try_for_each(|name| bundle.add("dataset_name", name))?;
        for entry in &mut data.datasets {
            let is_format = ["json", "csv", "parquet", "arrow", "text"].contains(&&*entry.path);
            // If `path` names a format, the files are at `data_dir` or `data_files`. Otherwise both
            // lie within `path`.
            let paths = match (&mut entry.data_dir, &mut entry.data_files) {
                (Some(folder), _) if is_format => vec![folder],
                (_, Some(DataFiles::Train(files))) if is_format => files.iter_mut().collect(),
                (_, Some(DataFiles::BySplit(splits))) if is_format => {
                    splits.values_mut().flatten().collect()
                }
                _ => vec![&mut entry.path],
            };
            (paths.into_iter()).try_for_each(|path| bundle.add("datasets", path))?;
        }
        // Packing refuses data that is too large, before its rows are searched for images.
        bundle.pack()?;
        bundle.add_images()?;

        let model = &mut settings.model_name_or_path;
        let is_scratch = model.starts_with(Settings::SCRATCH);
        let mut folder = model.split_off(if is_scratch {
            Settings::SCRATCH.len()
        } else {
            0
        });
        bundle.add("model_name_or_path", &mut folder)?;
        model.push_str(&folder);
        let others = [
            (
                "tokenizer_name_or_path",
                &mut settings.tokenizer_name_or_path,
            ),
            ("chat_template_path", &mut data.chat_template_path),
            (
                "reward_model_name_or_path",
                &mut settings.reward_model_name_or_path,
            ),
        ];
        for (key, name) in others {
            name.iter_mut().try_for_each(|name| bundle.add(key, name))?;
        }
        let teachers = settings.teacher_model_name_or_path.iter_mut();
        for name in teachers.flat_map(Teachers::names_mut) {
            bundle.add("teacher_model_name_or_path", name)?;
        }
        for module in Rewards::python_modules(settings)? {
            bundle.add_module(&module)?;
        }
        if let Some(python) = settings.python.as_ref().filter(|it| Path::new(it).exists()) {
            log::warn!(
                "python={python} is not sent with the job, so the image or a --mount must have it: \
                 unset it to use the image's own Python"
            );
        }
        if let Some(checkpoint) = &mut settings.resume_from_checkpoint {
            let mut name = checkpoint.to_string_lossy().into_owned();
            let key = "resume_from_checkpoint";
            ensure!(
                checkpoint.exists() || is_reachable(checkpoint, mounts),
                "{key}={name} is neither here nor under a --mount"
            );
            bundle.add(key, &mut name)?;
            *checkpoint = name.into();
        }
        Ok(bundle)
    }

    /// Adds the file, folder or glob that the setting `key` names, unless a pod can reach it
    /// already.
    fn add(&mut self, key: &str, name: &mut String) -> Result<()> {
        let path = ft_config::expand_home(name);
        if is_reachable(&path, self.mounts) {
            return Ok(());
        }
        let setting = format!("{key}={name}");
        let literal = Pattern::escape(&path.to_string_lossy());
        let pattern = match path.is_dir() {
            true => format!("{}/**/*", literal.trim_end_matches('/')),
            false if path.exists() => literal,
            false if is_no_path(name) => return Ok(()),
            // In Python's `datasets`, `**` also matches part of a file's name.
            false => match path
                .file_name()
                .and_then(|last| last.to_str()?.strip_prefix("**"))
            {
                Some(rest) => path
                    .with_file_name(format!("**/*{rest}"))
                    .display()
                    .to_string(),
                None => path.display().to_string(),
            },
        };
        let mut is_found = false;
        for file in glob::glob(&pattern).context(setting.clone())? {
            let file = file.context(setting.clone())?;
            // A folder's hidden files, such as .env or .git, are not the job's.
            if file.is_file() && hidden_parts(&file) <= hidden_parts(&path) {
                is_found = true;
                self.add_file(path_in_pod(&file)?, file)
                    .context(setting.clone())?;
            }
        }
        ensure!(
            is_found,
            "{setting} names no file here, and is under no --mount: check the path"
        );
        if path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
            *name = path_in_pod(&path)?.to_string_lossy().into_owned();
        }
        self.named.push(setting);
        Ok(())
    }

    /// Adds a reward's Python module and the user's modules that it imports. Those on `PYTHONPATH` go
    /// into the pod's working folder too, so the pod needs no such variable.
    fn add_module(&mut self, module: &str) -> Result<()> {
        let files = python_modules::files_of(module, &python_modules::search_path());
        if files.is_empty() {
            log::warn!(
                "the reward's module `{module}` is not in this folder or on PYTHONPATH, so it is not \
                 sent, and the image must have it"
            );
        }
        for (place, file) in files {
            let setting = format!("reward_funcs={}", place.display());
            (self.add_file(Path::new(".").join(place), file)).context(setting.clone())?;
            if !self.named.contains(&setting) {
                self.named.push(setting);
            }
        }
        Ok(())
    }

    fn add_file(&mut self, place: PathBuf, file: PathBuf) -> Result<()> {
        let bytes = file.metadata()?.len();
        if self.files.insert(place, file).is_none() {
            self.bytes += bytes;
        }
        ensure!(
            self.bytes <= MAX_CONTENT.0 && self.files.len() <= MAX_FILES,
            "it is too large to send with the job ({MAX_ARCHIVE} compressed, in {MAX_FILES} files): {WHERE_TO_PUT}"
        );
        Ok(())
    }

    /// Adds the image files that the rows of the data files name.
    fn add_images(&mut self) -> Result<()> {
        for (place, file) in self.files.clone() {
            for name in images_in(&file) {
                let [local, remote] =
                    [&file, &place].map(|rows| rows.with_file_name("").join(&name));
                if !local.is_file() || is_reachable(&name, self.mounts) {
                    continue;
                }
                let setting = || format!("the image {} of {}", name.display(), file.display());
                match normalize(&remote).filter(|remote| remote.is_relative()) {
                    Some(remote) => {
                        (self.add_file(path_in_pod(&remote)?, local)).with_context(setting)?
                    }
                    None => bail!(
                        "{} would not be at that path in a pod: make the path relative to the \
                         file; or, with the data, {WHERE_TO_PUT}",
                        setting()
                    ),
                }
            }
        }
        Ok(())
    }

    /// The files as a .tar.gz, or `None` if there are none.
    pub fn pack(&self) -> Result<Option<Vec<u8>>> {
        if self.files.is_empty() {
            return Ok(None);
        }
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::best()));
        archive.mode(tar::HeaderMode::Deterministic);
        for (place, file) in &self.files {
            (File::open(file).and_then(|mut content| archive.append_file(place, &mut content)))
                .with_context(|| format!("cannot read {}", file.display()))?;
        }
        let bytes = archive.into_inner()?.finish()?;
        let size = ByteSize(bytes.len() as u64);
        ensure!(
            size <= MAX_ARCHIVE,
            "{} is too large to send with the job ({size} compressed, and the limit is \
             {MAX_ARCHIVE}): {WHERE_TO_PUT}",
            self.named.join(" with ")
        );
        Ok(Some(bytes))
    }
}

/// Whether `name`, which matches no local file, is a Hub id or a name like `builtin:dates`.
fn is_no_path(name: &str) -> bool {
    const FILES: &str = "arrow csv gz j2 jinja json jsonl ndjson npy parquet tar tsv txt zst";
    let extension = Path::new(name).extension().unwrap_or_default();
    let is_file = FILES
        .split(' ')
        .any(|known| extension.eq_ignore_ascii_case(known));
    let is_word = |(kind, _): (&str, _)| kind.chars().all(|c| c.is_ascii_lowercase());
    name.split_once(':').is_some_and(is_word) || (RepoId::is_valid(name) && !is_file)
}

/// The strings in a data file that could be paths of images. A file that is not data has none.
fn images_in(file: &Path) -> Vec<PathBuf> {
    fn visit(value: &Value, found: &mut Vec<PathBuf>) {
        match value {
            Value::Object(entries) => entries.values().for_each(|value| visit(value, found)),
            Value::Array(items) => items.iter().for_each(|value| visit(value, found)),
            Value::String(text) if ImageFormat::from_path(text).is_ok() => {
                found.push(text.trim_start_matches("file://").replace('\\', "/").into());
            }
            _ => {}
        }
    }
    let mut found = Vec::new();
    // The `./` prefix keeps a relative path from being taken for a Hub id.
    let name = Path::new(".").join(file);
    let source = DataSource::resolve(&SourceSpec::new(name.to_string_lossy(), "train"));
    for chunk in source.iter().flat_map(DataSource::chunks).flatten() {
        (chunk.rows().flatten()).for_each(|row| visit(&row.fields.into(), &mut found));
    }
    found
}
