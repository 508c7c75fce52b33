//! Checks a checkpoint's files against their checksums, with the ranks sharing the work.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    manifest::{Corruption, Manifest},
    requests,
    storage::RunStorage,
};
use ft_runtime::comm::World;

/// Asks a rank whether these files of the checkpoint `folder` at `address` are intact.
#[derive(Serialize, Deserialize)]
struct CheckRequest {
    address: String,
    folder: String,
    files: Manifest,
}

/// Runs `open` on the leader, while the other ranks help to verify each checkpoint that it opens. Every
/// rank must call it, and only the leader gets the result.
pub fn open_together<T>(world: &World, open: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    if world.is_leader() {
        return requests::lead(world, open).map(Some);
    }
    let answer =
        |request: CheckRequest| check(&RunStorage::at(Path::new(&request.address))?, &request);
    requests::serve(world, answer).map(|()| None)
}

/// Fails unless all the request's files are intact.
fn check(
    storage: &RunStorage,
    CheckRequest { folder, files, .. }: &CheckRequest,
) -> Result<Vec<u8>> {
    let names = Vec::from_iter(files.files.keys().map(String::as_str));
    for (name, path) in names.iter().zip(storage.fetch_all(folder, &names)?) {
        files.verify(name, path.as_deref())?.map_or(Ok(()), Err)?;
    }
    Ok(Vec::new())
}

/// On the leader, within [`open_together`]: how each of these files differs from what was written.
pub(super) fn verify(
    world: &World,
    (storage, folder): (&RunStorage, &str),
    manifest: &Manifest,
    names: &[&str],
) -> Result<Vec<Option<Corruption>>> {
    let mut unchecked = names.to_vec();
    if world.size() > 1 && storage.is_shared() {
        let tensors = names
            .iter()
            .copied()
            .filter(|name| name.ends_with(".safetensors"));
        let share = |rank| tensors.clone().skip(rank).step_by(world.size());
        let request = |rank| CheckRequest {
            address: storage.address().to_string_lossy().into(),
            folder: folder.into(),
            files: manifest.only(share(rank)),
        };
        let ranks = 0..world.size().min(tensors.clone().count());
        let asked = ranks.clone().map(|rank| (rank, request(rank))).collect();
        let replies = requests::ask(world, asked, |request| check(storage, &request))?;
        // The leader checks again whatever a rank could not confirm, since the fault may be that rank's.
        for (rank, _) in ranks.zip(replies).filter(|(_, reply)| reply.is_ok()) {
            unchecked.retain(|name| share(rank).all(|it| it != *name));
        }
    }
    let paths = storage.fetch_all(folder, &unchecked)?;
    let verify = |name: &&str| match unchecked.iter().position(|it| it == name) {
        Some(index) => manifest.verify(name, paths[index].as_deref()),
        None => Ok(None),
    };
    names.iter().map(verify).collect()
}
