//! Finds out whether every rank can write in a run's folder or bucket.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};

use super::{RunFolder, storage::RunStorage};
use ft_runtime::comm::World;

/// One rank's access to a run's folder, in a job whose ranks can all write there.
#[derive(Clone)]
pub struct SharedFolder(pub(super) Arc<RunStorage>);

impl SharedFolder {
    /// Has each rank find a file that the leader has just written, and write one itself. A folder of
    /// the same name on another disk, or a read-only mount, fails that test. Every rank must call it,
    /// and only the leader has the `folder`.
    pub fn probe(folder: Option<&RunFolder>, world: &World) -> Result<Option<Self>> {
        if world.size() == 1 {
            return Ok(None);
        }
        // The files are named as temporary ones, so the next start removes any that a kill leaves.
        let storage = folder.map(RunFolder::storage);
        let (address, name, token): (String, String, String) = world.broadcast_object(|| {
            let name = format!(".tmpx{:05x}", rand::random::<u32>() >> 12);
            let (address, token) = (
                storage.map(RunStorage::address),
                rand::random::<u64>().to_string(),
            );
            // If this write fails, no rank finds the file.
            let _ = storage.map(|storage| storage.write(&name, &token));
            Ok((
                address.unwrap_or(Path::new("")).to_string_lossy().into(),
                name,
                token,
            ))
        })?;
        let open = || {
            let storage = RunStorage::at(Path::new(&address))?;
            ensure!(storage.read(&name)? == Some(token.into_bytes()));
            let own = format!(".tmp{:06}", world.rank());
            storage.write(&own, "")?;
            storage.remove(&own).map(|()| Self(Arc::new(storage)))
        };
        let own = open().ok();
        let odd: Option<usize> = world.all_reduce_object(own.is_some(), |can_write| {
            Ok(can_write.iter().position(|can| !can))
        })?;
        if let Some(storage) = storage {
            storage.remove(&name)?;
            storage.set_shared(odd.is_none());
        }
        if let Some(rank) = odd {
            log::info!("Rank {rank} cannot write to {address}, so checkpoints pass through rank 0");
        }
        Ok(own.filter(|_| odd.is_none()))
    }
}
