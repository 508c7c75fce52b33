//! Runs the generation engine on one thread, for the requests that other threads send it.

use std::collections::BTreeMap;
use std::sync::mpsc;

use anyhow::Result;
use tokio::sync::{mpsc as answers, oneshot};

use super::error::{ApiError, ApiResult};
use crate::generate::{Completion, FinishReason, Generator, Request, RequestId};

/// The most parts that wait for one client to read them. A client that falls further behind is
/// dropped, since the engine cannot wait for it.
const MAX_UNREAD_PARTS: usize = 1 << 15;

/// A part of an answer.
pub struct Part {
    /// The index of its request in the job.
    pub index: usize,
    pub completion: Completion,
    /// Whether a stop token ended the answer. The completion does not list that token.
    pub has_stop_token: bool,
}

enum Command {
    Start(Job),
    Stop,
}

/// The sequences of one HTTP request.
struct Job {
    requests: Vec<Request>,
    streams: bool,
    accepted: oneshot::Sender<Result<()>>,
    parts: answers::Sender<Result<Part>>,
}

struct Sequence {
    index: usize,
    /// The answer so far, if it is sent whole. That spares the HTTP threads a wake-up on each step.
    unsent: Option<Completion>,
    parts: answers::Sender<Result<Part>>,
}

/// The HTTP side of a [`Worker`].
#[derive(Clone)]
pub struct WorkerHandle(mpsc::Sender<Command>);

impl WorkerHandle {
    /// Queues all the `requests` or none. Dropping the receiver, or this future, cancels them.
    pub async fn start(
        &self,
        requests: Vec<Request>,
        streams: bool,
    ) -> ApiResult<answers::Receiver<Result<Part>>> {
        let (parts, receiver) = answers::channel(MAX_UNREAD_PARTS.max(requests.len()));
        let (accepted, verdict) = oneshot::channel();
        // If the worker has stopped, the job is dropped, which the wait below reports.
        let _ = self.0.send(Command::Start(Job {
            requests,
            streams,
            accepted,
            parts,
        }));
        let verdict = verdict.await.map_err(|_| ApiError::interrupted())?;
        verdict.map_err(|error| ApiError::bad_request(format!("{error:#}")))?;
        Ok(receiver)
    }

    /// Ends the worker, and interrupts any unfinished answers.
    pub fn stop(&self) {
        let _ = self.0.send(Command::Stop);
    }
}

pub struct Worker {
    generator: Generator,
    commands: mpsc::Receiver<Command>,
    sequences: BTreeMap<RequestId, Sequence>,
}

impl Worker {
    pub fn new(generator: Generator) -> (Self, WorkerHandle) {
        let (sender, commands) = mpsc::channel();
        let worker = Self {
            generator,
            commands,
            sequences: BTreeMap::new(),
        };
        (worker, WorkerHandle(sender))
    }

    /// Generates until the worker is stopped or the engine fails.
    pub fn run(mut self) -> Result<()> {
        loop {
            let awaited = (self.sequences.is_empty()).then(|| self.commands.recv());
            let awaited = awaited.map(|command| command.unwrap_or(Command::Stop));
            for command in Vec::from_iter(awaited.into_iter().chain(self.commands.try_iter())) {
                match command {
                    Command::Start(job) => self.start(job),
                    Command::Stop => return Ok(()),
                }
            }
            self.cancel_where(|sequence| sequence.parts.is_closed());
            if !self.sequences.is_empty() {
                for (id, part) in self.generator.step()? {
                    match part {
                        Ok(part) => self.deliver(id, part),
                        Err(error) => self.fail(id, error),
                    }
                }
            }
        }
    }

    fn start(&mut self, job: Job) {
        let mut requests = job.requests.into_iter().enumerate();
        let verdict = requests.try_for_each(|(index, request)| {
            let sequence = Sequence {
                index,
                unsent: (!job.streams).then(Completion::default),
                parts: job.parts.clone(),
            };
            (self.sequences).insert(self.generator.submit(request)?, sequence);
            Ok(())
        });
        if verdict.is_err() {
            self.cancel_where(|sequence| sequence.parts.same_channel(&job.parts));
        }
        let _ = job.accepted.send(verdict);
    }

    fn deliver(&mut self, id: RequestId, mut part: Completion) {
        let Some(sequence) = self.sequences.get_mut(&id) else {
            return;
        };
        let is_last = part.finish.is_some();
        // A step samples one token, and one that completes a stop string is listed.
        let has_stop_token = part.finish == Some(FinishReason::Stop) && part.tokens.is_empty();
        if let Some(unsent) = &mut sequence.unsent {
            unsent.extend(part);
            if !is_last {
                return;
            }
            part = std::mem::take(unsent);
        }
        let (index, parts) = (sequence.index, sequence.parts.clone());
        if is_last {
            self.sequences.remove(&id);
        }
        let part = Part {
            index,
            completion: part,
            has_stop_token,
        };
        if parts.try_send(Ok(part)).is_err() {
            self.cancel_where(|sequence| sequence.parts.same_channel(&parts));
        }
    }

    /// Tells a client that one of its answers has failed. It then leaves, which cancels the others.
    fn fail(&mut self, id: RequestId, error: anyhow::Error) {
        if let Some(sequence) = self.sequences.remove(&id) {
            let _ = sequence.parts.try_send(Err(error));
        }
    }

    fn cancel_where(&mut self, is_cancelled: impl Fn(&Sequence) -> bool) {
        for (id, _) in self.sequences.extract_if(.., |_, it| is_cancelled(it)) {
            self.generator.cancel(id);
        }
    }
}
