//! A file that is named by its URL, downloaded once into the cache.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reqwest::{Client, Url};
use xxhash_rust::xxh3::xxh3_128;

use super::{Hub, write_atomically};

impl Hub {
    /// The path of the file at `address`. The Hub's token is never sent there.
    pub fn fetch_url(&self, address: &str) -> Result<PathBuf> {
        let url = Url::parse(address).context("the data's address is not a valid URL")?;
        // Its user and its query may be secrets.
        let shown = url.origin().ascii_serialization() + url.path();
        let name = url.path().rsplit('/').next().unwrap_or_default();
        ensure!(!name.is_empty(), "{shown} names no file");
        let key = format!("{:032x}", xxh3_128(address.as_bytes()));
        let folder = self.cache.join("ft-urls").join(key);
        let path = folder.join(name);
        if path.is_file() {
            return Ok(path);
        }
        let download = || {
            ensure!(!self.offline, "HF_HUB_OFFLINE is set");
            log::info!("downloading {shown}");
            let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
            let client = (Client::builder().connect_timeout(self.patience))
                .read_timeout(self.patience)
                .build()?;
            let request = async { client.get(url.clone()).send().await?.error_for_status() };
            let mut response = (runtime.block_on(request)).map_err(reqwest::Error::without_url)?;
            let kind = response.headers().get(reqwest::header::CONTENT_TYPE);
            ensure!(
                !kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")),
                "it is a web page; give the address of the raw file"
            );
            fs::create_dir_all(&folder)?;
            write_atomically(&path, |file| {
                while let Some(bytes) =
                    (runtime.block_on(response.chunk())).map_err(reqwest::Error::without_url)?
                {
                    file.write_all(&bytes)?;
                }
                anyhow::Ok(())
            })
        };
        download().with_context(|| {
            format!("cannot download {shown}; if you have the file, give its path as dataset_name")
        })?;
        Ok(path)
    }
}
