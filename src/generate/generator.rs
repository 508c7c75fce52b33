//! The public face of generation: requests in, text out.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Error, Result, ensure};
use candle_core::Tensor;

use super::{
    detokenizer::Detokenizer,
    dispatch::Dispatcher,
    generation_loop::GenerationLoop,
    logits::logits,
    open::open,
    params::SamplingParams,
    request::{Completion, FinishReason, Request, RequestId},
    sequence::TokenRules,
    served_model::ServedModel,
};
use crate::{checkpoint::PromptFormat, config::Settings};
use ft_data::{Prompt, Tokenizer};
use ft_runtime::comm::World;

/// Generates text from a Hub id, a model's folder or an adapter's folder.
///
/// [`generate`](Self::generate) streams one answer, and [`generate_all`](Self::generate_all) batches
/// many. To take requests as they come, [`submit`](Self::submit) them between calls of
/// [`step`](Self::step).
pub struct Generator {
    dispatcher: Dispatcher,
    models: Vec<Arc<ServedModel>>,
    pending: HashMap<RequestId, PendingRequest>,
    /// The number of pending requests on each replica.
    loads: Vec<usize>,
    submitted: u64,
    was_cut_short: bool,
}

struct PendingRequest {
    model: usize,
    replica: usize,
    detokenizer: Detokenizer,
}

impl Generator {
    /// Loads a Hub id or a folder, with the default settings.
    pub fn open(name_or_path: &str) -> Result<Self> {
        Self::new(&Settings {
            model_name_or_path: name_or_path.into(),
            ..Settings::default()
        })
    }

    /// Loads `model_name_or_path` on one device. Of the other settings it uses the revision, the
    /// types, the backend, the chat template and the size of the KV cache.
    pub fn new(settings: &Settings) -> Result<Self> {
        Self::with_adapters(settings, &[])
    }

    /// As [`new`](Self::new), and also loads `others`: adapters of the same base, or the base itself.
    /// The base's weights are held once.
    pub fn with_adapters(settings: &Settings, others: &[String]) -> Result<Self> {
        let settings = Settings {
            fsdp_parallelism: 1,
            context_parallelism: 1,
            tensor_parallelism: 1,
            ..settings.clone()
        };
        Self::on(&settings, others, World::alone())
    }

    /// As [`with_adapters`](Self::with_adapters), for one rank of a job. Every rank but the leader
    /// must then [`follow`](Self::follow).
    pub(crate) fn on(settings: &Settings, others: &[String], world: World) -> Result<Self> {
        let (engine, models) = open(settings, others, world)?;
        let rules = models.iter().map(|it| TokenRules::of(&it.tokenizer));
        let generation = GenerationLoop::new(&engine, rules.collect(), engine.kv_budget, 1)?;
        let (context, cached) = (
            engine.model.decoder.config.context,
            generation.most_tokens(),
        );
        if cached < context {
            log::info!(
                "The KV cache holds {cached} tokens, which limits the model's context of {context} (see kv_cache_size)."
            );
        }
        let models = (models.into_iter().map(|it| it.within(cached).into())).collect();
        let dispatcher = Dispatcher::new(engine, generation);
        Ok(Self {
            loads: vec![0; dispatcher.replicas()],
            dispatcher,
            models,
            pending: HashMap::new(),
            submitted: 0,
            was_cut_short: false,
        })
    }

    /// Does this rank's share of the leader's requests, until the leader's generator is dropped.
    pub(crate) fn follow(mut self) -> Result<()> {
        self.dispatcher.follow()
    }

    /// The models, in the order that they were named. [`Request::model`] is an index into them.
    pub fn models(&self) -> &[Arc<ServedModel>] {
        &self.models
    }

    /// Turns text or a chat into a prompt.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.models[0].tokenizer
    }

    /// The format of the prompts that the model was trained on. For a model that `ft` did not
    /// train, or with `chat_template_path`, it is a chat if there is a chat template.
    pub fn prompt_format(&self) -> Result<PromptFormat> {
        self.models[0].prompt_format()
    }

    /// A user's text as a prompt in the trained format. [`PromptFormat::prompt`] builds one in any format.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        (self.prompt_format()?).prompt(self.tokenizer(), None, text, &[])
    }

    /// The most tokens that the model can read, and that the KV cache can hold.
    pub fn context(&self) -> usize {
        self.models[0].context()
    }

    /// Whether the last answer of [`generate`](Self::generate) ended at `max_new_tokens` or at the
    /// context, and not by itself.
    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short
    }

    /// Continues a prompt. Gives `on_text` each piece as it comes, and returns the whole. An
    /// error from `on_text` ends the answer, and is returned.
    ///
    /// A prefix that the prompt shares with recent prompts and their answers is reused from the KV
    /// cache, as long as its images are the same.
    pub fn generate(
        &mut self,
        prompt: impl Into<Prompt>,
        params: impl Into<SamplingParams>,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<String> {
        let request = Request::new(prompt, params.into());
        let answer = self
            .run_all([request], |part| on_text(&part.text))?
            .remove(0);
        self.was_cut_short = answer.finish == Some(FinishReason::Length);
        Ok(answer.text)
    }

    /// Answers many requests together, and returns the answers in the same order.
    pub fn generate_all(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Vec<Completion>> {
        self.run_all(requests, |_| Ok(()))
    }

    /// The f32 logits that follow each token, as a tensor of tokens by vocabulary.
    pub fn logits(&mut self, sequence: impl Into<Prompt>) -> Result<Tensor> {
        logits(&mut self.dispatcher.engine, sequence)
    }

    /// Queues a request. An error concerns this request alone.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        (self.dispatcher.generation).check(&self.dispatcher.engine, &request)?;
        let (id, replicas) = (RequestId(self.submitted), 0..self.loads.len());
        let replica = replicas.min_by_key(|&it| self.loads[it]).unwrap_or(0);
        self.submitted += 1;
        self.loads[replica] += 1;
        let pending = PendingRequest {
            model: request.model,
            replica,
            detokenizer: Detokenizer::new(request.params.stop.clone()),
        };
        self.pending.insert(id, pending);
        self.dispatcher.add(replica, id, request);
        Ok(id)
    }

    /// Drops a request, if it is pending.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(replica) = self.forget(id) {
            self.dispatcher.cancel(replica, id);
        }
    }

    /// Runs one forward pass, and returns what it added to the answers. A request's last part has
    /// its `finish`, or is the error that ended that request alone. After an error of the whole step
    /// the generator cannot go on.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Completion>)>> {
        let parts = self.dispatcher.step()?.into_iter();
        Ok((parts.map(|(id, part)| (id, self.with_text(id, part.map_err(Error::msg))))).collect())
    }

    /// Gives a part its text, and takes its request off the pending ones if it was the last.
    fn with_text(&mut self, id: RequestId, part: Result<Completion>) -> Result<Completion> {
        let goes_on = |part: &Result<Completion>| part.as_ref().is_ok_and(|it| it.finish.is_none());
        let is_running = goes_on(&part);
        let part = part.and_then(|mut part| {
            let pending = self
                .pending
                .get_mut(&id)
                .context("the request is not pending")?;
            (pending.detokenizer).fill(&self.models[pending.model].tokenizer, &mut part)?;
            Ok(part)
        });
        if !is_running {
            self.forget(id);
        } else if !goes_on(&part) {
            self.cancel(id);
        }
        part
    }

    /// The number of requests that have been submitted, and have not finished.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// The most requests that run at once. Keeping about twice as many pending keeps every pass full.
    pub fn max_num_seqs(&self) -> usize {
        self.dispatcher.generation.max_running() * self.loads.len()
    }

    /// Takes a request off the pending ones, and returns its replica.
    fn forget(&mut self, id: RequestId) -> Option<usize> {
        let replica = self.pending.remove(&id)?.replica;
        self.loads[replica] -= 1;
        Some(replica)
    }

    fn run_all(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        mut on_part: impl FnMut(&Completion) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        ensure!(
            self.pending.is_empty(),
            "requests from `submit` are pending: finish them with `step`, or cancel them"
        );
        let (first, mut requests, mut answers) = (self.submitted, requests.into_iter(), Vec::new());
        let mut run = || loop {
            let room = (2 * self.max_num_seqs()).saturating_sub(self.pending());
            for request in requests.by_ref().take(room) {
                self.submit(request)?;
                answers.push(Completion::default());
            }
            if self.pending.is_empty() {
                return anyhow::Ok(());
            }
            for (RequestId(id), part) in self.step()? {
                let part = part?;
                on_part(&part)?;
                answers[(id - first) as usize].extend(part);
            }
        };
        let result = run();
        for id in Vec::from_iter(self.pending.keys().copied()) {
            self.cancel(id);
        }
        result.map(|()| answers)
    }
}
