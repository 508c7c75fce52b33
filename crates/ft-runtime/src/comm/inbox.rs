//! The messages that a rank has received, and the two threads that read its link and send its heartbeats.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use super::{
    JobFailure,
    link::{Activity, Channel, Frame, Link},
    lock,
};

#[derive(Default)]
pub struct Inbox {
    contents: Mutex<InboxContents>,
    changed: Condvar,
}

#[derive(Default)]
pub struct InboxContents {
    /// The node of each rank, set once all ranks have joined.
    pub nodes: Option<Vec<usize>>,
    /// The unread messages, by sender and channel.
    pub messages: HashMap<(usize, Channel), VecDeque<Vec<u8>>>,
    /// The unanswered requests to each service, with their senders.
    pub requests: HashMap<usize, VecDeque<(usize, Vec<u8>)>>,
    /// The number of services that this rank has started.
    pub services: usize,
    pub store: HashMap<String, Vec<u8>>,
    pub failure: Option<JobFailure>,
    pub has_left: bool,
    /// How many of this rank's threads are waiting for other ranks.
    pub waiting: usize,
    /// How many waits have begun, so that the coordinator can tell one long wait from many short ones.
    pub waits: u64,
    /// How many of this rank's threads are in work that is exempt from `ddp_timeout`.
    pub without_timeout: usize,
}

impl Inbox {
    /// Starts one thread that reads the link into the inbox and one that sends heartbeats. They end when
    /// the rank leaves or the link breaks.
    pub fn spawn_threads(
        self: &Arc<Self>,
        link: &Arc<Link>,
        address: &str,
        interval: Duration,
    ) -> std::io::Result<()> {
        let (inbox, reading, address) = (self.clone(), link.clone(), address.to_owned());
        thread::Builder::new().spawn(move || {
            let why = inbox.read_link(&reading);
            reading.close();
            let message = format!("rank 0's node, at {address}, {why}");
            inbox.change(|contents| {
                contents
                    .failure
                    .get_or_insert(JobFailure::lost(None, message));
            });
        })?;
        let (inbox, link) = (self.clone(), link.clone());
        thread::Builder::new().spawn(move || {
            while let Some(activity) = inbox.activity() {
                link.send(&Frame::Heartbeat(activity), &[]);
                thread::sleep(interval);
            }
        })?;
        Ok(())
    }

    /// Reads frames into the inbox until the link breaks, and returns the reason why it did.
    fn read_link(&self, link: &Link) -> String {
        let mut begun: HashMap<(usize, Channel), Vec<u8>> = HashMap::new();
        loop {
            let (frame, mut bytes) = match link.receive() {
                Ok(received) => received,
                Err(why) => return why,
            };
            match frame {
                Frame::Chunk {
                    peer,
                    channel,
                    last,
                } => {
                    let message = begun.entry((peer, channel)).or_default();
                    message.append(&mut bytes);
                    if last {
                        self.deliver(peer, channel, std::mem::take(message));
                    }
                }
                Frame::Welcome(nodes) => self.change(|contents| contents.nodes = Some(nodes)),
                Frame::Put(key) => self.change(|contents| drop(contents.store.insert(key, bytes))),
                Frame::Failed(failure) => self.change(|contents| {
                    contents.failure.get_or_insert(failure);
                }),
                Frame::Heartbeat(_) | Frame::Hello(_) | Frame::Goodbye => {}
            }
        }
    }

    fn activity(&self) -> Option<Activity> {
        let contents = lock(&self.contents);
        (!contents.has_left).then_some(match (contents.without_timeout, contents.waiting) {
            (0, 0) => Activity::Working,
            (0, _) => Activity::Waiting(contents.waits),
            _ => Activity::WithoutTimeout,
        })
    }

    pub fn deliver(&self, sender: usize, channel: Channel, message: Vec<u8>) {
        self.change(|contents| match channel {
            Channel::Request(id) => contents
                .requests
                .entry(id)
                .or_default()
                .push_back((sender, message)),
            _ => contents
                .messages
                .entry((sender, channel))
                .or_default()
                .push_back(message),
        });
    }

    pub fn change(&self, change: impl FnOnce(&mut InboxContents)) {
        change(&mut lock(&self.contents));
        self.changed.notify_all();
    }

    /// Waits until `take` returns a value. Returns `None` after `limit`, and an error if the job fails
    /// first.
    pub fn wait<T>(
        &self,
        limit: Duration,
        mut take: impl FnMut(&mut InboxContents) -> Option<T>,
    ) -> Result<Option<T>, JobFailure> {
        let mut found = None;
        let goes_on = |contents: &mut InboxContents| {
            found = take(contents);
            found.is_none() && contents.failure.is_none()
        };
        let (contents, _) = (self.changed)
            .wait_timeout_while(lock(&self.contents), limit, goes_on)
            .unwrap_or_else(PoisonError::into_inner);
        match &contents.failure {
            Some(failure) if found.is_none() => Err(failure.clone()),
            _ => Ok(found),
        }
    }
}
