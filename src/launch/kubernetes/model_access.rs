//! Asks the Hub, before a job takes any machines, whether it would give the pods their model.
//!
//! Opening the model here would prove nothing: this machine has a cache and perhaps a token from
//! `hf auth login`, and the pods have neither.

use std::env;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::chart::RenderedJob;
use super::files::is_reachable;
use super::secret::{HUB_TOKEN, KubeSecret};
use crate::config::Settings;
use ft_config::BadConfig;
use ft_hub::{Hub, ModelRefusal, RepoId, probe_model};

const ENDPOINT: &str = "HF_ENDPOINT";

/// Fails if the Hub refuses a model that the pods need. A Hub that gives no response only warns.
pub(super) fn check(settings: &Settings, pods: &RenderedJob, secret: &KubeSecret) -> Result<()> {
    let variable = |name| {
        env::var(name)
            .ok()
            .map(|text| text.trim().to_owned())
            .filter(|text| !text.is_empty())
    };
    let hub = Hub::from_env();
    if hub.offline {
        return Ok(());
    }
    let (mirror, token, sent) = (variable(ENDPOINT), variable(HUB_TOKEN), secret.keys());
    // An `HF_*` variable that differs in the pods may give them another Hub, token or cache.
    let others = (sent.iter().copied()).filter(|name| ![ENDPOINT, HUB_TOKEN].contains(name));
    let unsent = (mirror.is_some() && !sent.contains(&ENDPOINT)).then_some(ENDPOINT);
    let differing = (others
        .chain(pods.variables.iter().map(String::as_str))
        .chain(unsent))
    .find(|name| name.starts_with("HF_"));

    let is_on_the_hub = |name: &str| {
        RepoId::is_valid(name)
            && !Path::new(name).exists()
            && !is_reachable(&pods.working_folder.join(name), &pods.durable)
    };
    let teachers = settings.teachers()?;
    let teachers = (teachers.iter()).map(|it| {
        (
            it.name_or_path.as_str(),
            it.revision.as_deref().unwrap_or("main"),
        )
    });
    for (name, revision) in models(settings)
        .chain(teachers)
        .filter(|(name, _)| is_on_the_hub(name))
    {
        match (refusal(&hub, token.as_deref(), name, revision), differing) {
            (Ok(None), _) => {}
            (Err(error), _) => {
                log::warn!("`{name}` is not checked, since the Hub gives no answer here: {error}")
            }
            (Ok(Some(refusal)), Some(variable)) => log::warn!(
                "{refusal}. The pods may get it all the same, since their {variable} is their own"
            ),
            (Ok(Some(refusal)), None) => {
                return Err(BadConfig::mark(anyhow!(
                    "{refusal}. If the pods have it in some other way, submit with HF_HUB_OFFLINE=1"
                )));
            }
        }
    }
    Ok(())
}

/// The name and revision of the model, the tokenizer and the reward model that the settings ask for.
fn models(settings: &Settings) -> impl Iterator<Item = (&str, &str)> {
    let model = match settings.scratch_shape() {
        Some(shape) => shape.contains('/').then_some(shape),
        None => Some(settings.model_name_or_path.as_str()),
    };
    let revision = settings.model_revision.as_deref().unwrap_or("main");
    let others = [
        &settings.tokenizer_name_or_path,
        &settings.reward_model_name_or_path,
    ];
    let others = others
        .into_iter()
        .flatten()
        .map(|name| (name.as_str(), "main"));
    model.map(|name| (name, revision)).into_iter().chain(others)
}

/// If the Hub refuses a model to the holder of `token`, the reason and the remedy.
fn refusal(hub: &Hub, token: Option<&str>, name: &str, revision: &str) -> Result<Option<String>> {
    let give_token = match token {
        Some(_) => "check that HF_TOKEN is valid and may read it",
        None => "export HF_TOKEN, since a token that `hf auth login` stored is not sent",
    };
    let explain = |refusal| match refusal {
        ModelRefusal::Gated => {
            format!("`{name}` is gated: accept its licence on the Hub, and {give_token}")
        }
        ModelRefusal::RevisionNotFound => format!("`{name}` has no revision `{revision}`"),
        ModelRefusal::RepoNotFound => format!(
            "`{name}` is not here, under a --mount or on the Hub: check the spelling, and if it is \
             private, {give_token}"
        ),
    };
    Ok(probe_model(hub, token, name, revision)?.map(explain))
}

#[cfg(test)]
mod tests {
    use super::*;
    use ft_hub::test_server::{Fault, TOKEN, TestServer};

    #[test]
    fn only_the_hubs_own_no_is_a_refusal() {
        let hub = TestServer::start();
        for name in ["open", "gated"] {
            hub.commit(
                &format!("models/a/{name}"),
                "main",
                &[("config.json", b"{}")],
            );
        }
        hub.commit(
            "models/a/adapter",
            "refs/pr/1",
            &[("adapter_config.json", b"{}")],
        );
        hub.gate("models/a/gated");
        let ask = |token, name, revision| refusal(&hub.hub(), token, name, revision).unwrap();
        for (token, name, revision, words) in [
            (None, "a/gated", "main", "export HF_TOKEN"),
            (
                Some(TOKEN),
                "a/gated",
                "main",
                "licence on the Hub, and check",
            ),
            (None, "a/opne", "main", "spelling"),
            (Some(TOKEN), "a/opne", "main", "spelling"),
            (None, "a/open", "v2", "no revision `v2`"),
        ] {
            let said = ask(token, name, revision).unwrap();
            assert!(said.contains(words), "{said}");
        }
        assert_eq!(ask(None, "a/open", "main"), None);
        assert_eq!(ask(None, "a/adapter", "refs/pr/1"), None);
        for status in [403, 503] {
            hub.spoil("resolve", Fault::Status(status), 1);
            assert_eq!(ask(None, "a/opne", "main"), None);
        }
    }
}
