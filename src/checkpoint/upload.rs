//! Which of a folder's files go to the Hub.
//!
//! Only files known to be part of a model are sent, since the others may hold data, local paths
//! or secrets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use ft_hub::{Adapter, Destination, NAMED_TEMPLATES, read_json};

const CONFIG: &str = "config.json";

/// Matches the files that decide what a model computes. An upload deletes stale ones, since a
/// library could load them in place of the new files.
static MODEL: LazyLock<Regex> = LazyLock::new(|| {
    whole_name(&format!(
        r"(adapter_)?model\.safetensors | model-\d+-of-\d+\.safetensors
        | model\.safetensors\.index\.json
        | ((adapter|generation|tokenizer|processor|preprocessor|quantization|score)_)?config\.json
        | tokenizer\.(json|model) | (special_tokens_map|added_tokens|vocab)\.json | merges\.txt
        | chat_template\.(jinja|json) | {NAMED_TEMPLATES}/[^/]+\.jinja",
    ))
});
static EXTRAS: LazyLock<Regex> = LazyLock::new(|| {
    whole_name(r"[^.].*\.gguf | README\.md | (LICEN[CS]E|NOTICE)(\.txt|\.md)? | metrics\.jsonl")
});

fn whole_name(pattern: &str) -> Regex {
    Regex::new(&format!("(?x)^({pattern})$")).expect("the pattern is valid")
}

/// The local files to upload to the Hub, by their paths in the repository.
pub struct ModelUpload(BTreeMap<String, PathBuf>);

impl ModelUpload {
    /// Picks the files of a model's folder, or takes one GGUF file.
    pub fn of(path: &Path) -> Result<Self> {
        let list = || {
            let mut files = BTreeMap::new();
            if let Some(name) = path.file_name().filter(|_| path.is_file()) {
                files.insert(name.display().to_string(), path.to_owned());
                return anyhow::Ok(files);
            }
            for entry in path.read_dir()? {
                let entry = entry?;
                files.insert(entry.file_name().display().to_string(), entry.path());
            }
            for entry in path.join(NAMED_TEMPLATES).read_dir().into_iter().flatten() {
                let entry = entry?;
                let name = format!("{NAMED_TEMPLATES}/{}", entry.file_name().display());
                files.insert(name, entry.path());
            }
            files.remove(NAMED_TEMPLATES);
            Ok(files)
        };
        let files = list().with_context(|| format!("cannot read {}", path.display()))?;
        let (files, others): (BTreeMap<_, _>, _) = files
            .into_iter()
            .partition(|(name, _)| MODEL.is_match(name) || EXTRAS.is_match(name));
        let upload = Self(files);
        ensure!(
            upload.has_safetensors() || upload.0.keys().any(|name| name.ends_with(".gguf")),
            "{} holds no finished model, adapter or GGUF file; give a finished run's folder, a \
             checkpoint or an export",
            path.display()
        );
        if !others.is_empty() {
            let names = Vec::from_iter(others.into_keys());
            log::info!("Not uploaded: {}", names.join(", "));
        }
        Ok(upload)
    }

    /// Commits the files, in place of any earlier model in the repository.
    pub fn send(&self, destination: &Destination) -> Result<()> {
        let mut stale = destination.files()?;
        stale.retain(|name| {
            self.has_safetensors() && MODEL.is_match(name) && !self.0.contains_key(name)
        });
        ensure!(
            !stale.iter().any(|name| name == CONFIG),
            "{} holds a whole model, which this adapter would be loaded on top of; push to another \
             repository, or merge the adapter with `ft export` first",
            destination.name()
        );
        if let Some(path) = self.0.get(Adapter::CONFIG)
            && let Some(base) = read_json(path)?["base_model_name_or_path"].as_str()
            && Path::new(base).is_absolute()
        {
            log::warn!(
                "the adapter's config names its base by a local path, so it loads only here; \
                 `ft export` makes a model that loads anywhere"
            );
        }
        destination.commit(&self.0, &stale, "Upload with ft")?;
        if !stale.is_empty() {
            log::info!("Removed an earlier model's {}", stale.join(", "));
        }
        Ok(())
    }

    /// Whether there are safetensors and a config. The config is saved last, so the weights are
    /// complete.
    fn has_safetensors(&self) -> bool {
        (self.0.contains_key(CONFIG) || self.0.contains_key(Adapter::CONFIG))
            && self.0.keys().any(|name| name.ends_with(".safetensors"))
    }
}
