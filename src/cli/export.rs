//! `ft export`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::print;
use crate::checkpoint::llama_cpp;
use crate::export::{Agreement, ExportDtype, ExportFormat, export};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A run's folder, a checkpoint, or the folder or Hub id of any model or adapter
    run: String,

    /// A new folder, or for GGUF a new file. GGUF in a folder (`OUT/`) comes with a model card
    out: PathBuf,

    /// The file format. Defaults to gguf if OUT ends in .gguf, and otherwise to hf
    #[arg(long, ignore_case = true)]
    format: Option<ExportFormat>,

    /// The weights' dtype. The default is one precise enough to keep what training changed
    #[arg(long, ignore_case = true)]
    dtype: Option<ExportDtype>,

    /// Merge an adapter into this copy of its base, such as the 16-bit original of a 4-bit one
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        crate::launch::clean_up_on_signal()?;
        let format = self.format.unwrap_or(match self.out.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("gguf") => ExportFormat::Gguf,
            _ => ExportFormat::Hf,
        });
        let exported = export(
            &self.run,
            self.base.as_deref(),
            &self.out,
            format,
            self.dtype,
        )?;
        let merged = exported
            .merged_into
            .map(|base| format!("The adapter is merged into {base}.\n"))
            .unwrap_or_default();
        let (path, export_dtype) = (exported.path.to_string_lossy(), exported.export_dtype);
        let projector = exported.projector.as_ref().map(|it| it.to_string_lossy());
        let beside = projector.as_ref().map_or(String::new(), |projector| {
            format!(", and its image projector as {projector}")
        });
        let command = match format {
            ExportFormat::Gguf | ExportFormat::GgufText => {
                let command = llama_cpp(&path, projector.as_deref(), exported.prompt_format);
                format!(":\n  {command}")
            }
            ExportFormat::Hf => ", as its README.md shows.".into(),
        };
        let usage = match exported.has_score_head {
            true => "Score texts with it as its README.md shows.".into(),
            false => format!("Give prompts {}{command}", exported.prompt_format),
        };
        print(format_args!(
            "Exported {path} in {export_dtype}{beside}.\n{merged}Read back, it {}:\n  {}.\n{usage}\n",
            Agreement::verdict(export_dtype),
            exported.agreement.to_string().replace("; ", ";\n  "),
        ))
    }
}
