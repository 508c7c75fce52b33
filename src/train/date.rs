//! Chooses the date that a run's chat template prints, so that a resumed run gets the same tokens.

use anyhow::Result;
use jiff::civil::DateTime;

use crate::{checkpoint::RunFolder, config::Settings, load::model_limits};
use ft_data::Data;
use ft_hub::ModelFiles;
use ft_models::DecoderConfig;
use ft_runtime::comm::World;

/// The run's date. Rank 0 reads it from the run's folder and broadcasts it, so every rank must call
/// this.
pub fn agree(
    settings: &Settings,
    files: &ModelFiles,
    folder: Option<&RunFolder>,
    world: &World,
) -> Result<DateTime> {
    let date = folder.map(|folder| of_run(settings, files, folder));
    let date = world.broadcast_object(|| Ok(date.transpose()?.map(|date| date.to_string())))?;
    Ok(date.unwrap_or_default().parse()?)
}

/// The date that the run recorded or, if it recorded none, the candidate that reproduces its tokens.
fn of_run(settings: &Settings, files: &ModelFiles, folder: &RunFolder) -> Result<DateTime> {
    let dates = folder.template_dates(settings)?;
    let run = folder.resumed_run(settings.resume_from_checkpoint.as_deref());
    let Some(run) = run.filter(|_| dates.len() > 1) else {
        return Ok(dates[0]);
    };
    // Errors are ignored here, since the run reports them when it reads the same inputs.
    let gives_its_tokens = |date: DateTime| {
        let mut settings = settings.clone();
        settings.data.template_date = Some(date);
        let (tokenizer, additions) = crate::load::tokenizer(&settings, files).ok()?;
        (tokenizer.chat_template()).filter(|source| source.contains("strftime_now"))?;
        let config = DecoderConfig::from_json(&files.config().ok()?).ok()?;
        let limits = model_limits(&config, &additions);
        Some(run.trained_on(&Data::prepare(&settings.data_config(), &tokenizer, limits).ok()?))
    };
    for &date in &dates {
        if gives_its_tokens(date) != Some(false) {
            return Ok(date);
        }
    }
    log::warn!(
        "this run did not record the date that its chat template printed. If that was not {}, give \
         it as template_date=YYYY-MM-DD",
        dates[0].date()
    );
    Ok(dates[0])
}
