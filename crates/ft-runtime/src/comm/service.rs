//! Requests that any rank may make of any other at any time, which a thread on each rank answers.

use std::{
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

use super::{
    inbox::{Inbox, InboxContents},
    link::{Channel, Link},
    lock,
};

/// A rank's means to call one service on the other ranks. Unlike a [`World`](super::World), it does not
/// keep its rank in the job, so a background thread may hold it.
pub struct Service {
    pub(super) id: usize,
    pub(super) inbox: Arc<Inbox>,
    pub(super) link: Arc<Link>,
    pub(super) launch_ranks: Arc<[usize]>,
    /// Replies are matched to requests by their order, so one thread calls at a time.
    pub(super) turn: Mutex<()>,
}

impl Service {
    /// Starts the thread that answers the other ranks, until this rank leaves or the job fails.
    pub(super) fn answer_with(
        &self,
        answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static,
    ) -> Result<()> {
        let (id, inbox, link) = (self.id, self.inbox.clone(), self.link.clone());
        thread::Builder::new().spawn(move || {
            while let Ok((caller, request)) =
                next(&inbox, |it| it.requests.get_mut(&id)?.pop_front())
            {
                link.send_message(caller, Channel::Reply(id), &answer(&request));
            }
        })?;
        Ok(())
    }

    /// Sends each request to the other rank that it names, and returns the replies in the same order.
    pub fn call(&self, requests: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> {
        let _turn = lock(&self.turn);
        for (rank, request) in requests {
            (self.link).send_message(self.launch_ranks[*rank], Channel::Request(self.id), request);
        }
        let reply = |(rank, _): &(usize, _)| {
            let sender = (self.launch_ranks[*rank], Channel::Reply(self.id));
            next(&self.inbox, |it| it.messages.get_mut(&sender)?.pop_front())
        };
        requests.iter().map(reply).collect()
    }
}

/// Waits until `take` returns a value. Fails once this rank has left the job, or the job has failed.
fn next<T>(inbox: &Inbox, mut take: impl FnMut(&mut InboxContents) -> Option<T>) -> Result<T> {
    let taken = inbox.wait(Duration::MAX, |contents| match contents.has_left {
        true => Some(None),
        false => take(contents).map(Some),
    })?;
    taken.flatten().context("this rank has left the job")
}
