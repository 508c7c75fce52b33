//! Reading what other ranks have tokenised. Each rank keeps its share in temporary files, and sends
//! ranges of them on request.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};

use crate::disk::DiskList;

/// Turns a request from another rank into its reply.
pub type Answer = Box<dyn Fn(&[u8]) -> Vec<u8> + Send>;
/// Sends each request to the other rank that it names, and returns the replies in order.
pub type Call = Box<dyn Fn(&[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> + Send + Sync>;

/// The ranks of a job that prepare their data together. Every rank makes the same calls.
pub trait Ranks {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's text, in rank order.
    fn all_gather(&self, own: String) -> Result<Vec<String>>;

    /// Has `answer` reply to the other ranks for as long as the job lasts.
    fn serve(&self, answer: Answer) -> Result<Call>;
}

/// A range of bytes in one of a rank's files.
#[derive(Clone)]
pub struct Extent {
    pub rank: usize,
    pub file: usize,
    pub bytes: Range<u64>,
}

type OwnFiles = Arc<RwLock<Vec<DiskList<u8>>>>;

/// The files of all ranks. Each rank has one for each data set that the ranks have shared.
pub struct RankFiles {
    rank: usize,
    own: OwnFiles,
    call: Call,
}

impl RankFiles {
    /// Starts to serve this rank's files. Every rank must call it.
    pub fn new(ranks: &dyn Ranks) -> Result<Self> {
        let own = OwnFiles::default();
        let served = own.clone();
        let answer = move |request: &[u8]| {
            read_own(&served, request).unwrap_or_else(|error| format!("{error:#}").into_bytes())
        };
        Ok(Self {
            rank: ranks.rank(),
            own,
            call: ranks.serve(Box::new(answer))?,
        })
    }

    /// Adds a file of this rank's, and returns its number.
    pub fn add(&self, file: DiskList<u8>) -> usize {
        let mut own = self.own.write().unwrap_or_else(PoisonError::into_inner);
        own.push(file);
        own.len() - 1
    }

    /// The bytes of each extent. All ranks are asked at once, each in one request.
    pub fn read(&self, extents: &[Extent]) -> Result<Vec<Vec<u8>>> {
        let mut by_rank = BTreeMap::<usize, Vec<_>>::new();
        for Extent { rank, file, bytes } in extents {
            by_rank.entry(*rank).or_default().push((file, bytes));
        }
        let requests =
            (by_rank.iter()).map(|(&rank, ranges)| Ok((rank, serde_json::to_vec(ranges)?)));
        let requests = requests.collect::<Result<Vec<_>>>()?;
        let (own, others): (Vec<_>, Vec<_>) =
            requests.into_iter().partition(|it| it.0 == self.rank);
        let replies = (self.call)(&others)?;
        let mut replies = BTreeMap::from_iter(others.iter().map(|it| it.0).zip(replies));
        for (rank, request) in own {
            replies.insert(rank, read_own(&self.own, &request)?);
        }

        let mut unread = BTreeMap::new();
        for (rank, reply) in &replies {
            let due: u64 = by_rank[rank].iter().map(|(_, it)| it.end - it.start).sum();
            let data = reply
                .strip_prefix(SUCCESS)
                .filter(|data| data.len() as u64 == due);
            let failure = || {
                format!(
                    "rank {rank} did not send its rows: {:.300}",
                    String::from_utf8_lossy(reply)
                )
            };
            unread.insert(*rank, data.with_context(failure)?);
        }
        let take = |Extent { rank, bytes, .. }: &Extent| {
            let length = (bytes.end - bytes.start) as usize;
            Some(unread.get_mut(rank)?.split_off(..length)?.to_vec())
        };
        let all: Option<_> = extents.iter().map(take).collect();
        all.context("a rank did not reply")
    }
}

/// The start of a reply that holds the requested bytes. Any other reply is an error's text.
const SUCCESS: &[u8] = &[0];

fn read_own(files: &OwnFiles, request: &[u8]) -> Result<Vec<u8>> {
    let (files, mut reply) = (
        files.read().unwrap_or_else(PoisonError::into_inner),
        SUCCESS.to_vec(),
    );
    for (file, bytes) in serde_json::from_slice::<Vec<(usize, Range<u64>)>>(request)? {
        ensure!(file < files.len(), "the ranks are out of step");
        reply.extend(files[file].read(bytes)?);
    }
    Ok(reply)
}
