//! Reads any data set as one run of tokens, or as text on which to train a tokenizer.

use std::iter;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::corpus::{Corpus, CorpusStorage, SYNTHETIC};
use super::find::Shards;
use super::shard::TokenShard;
use crate::disk::DiskWriter;
use crate::format::{Record, RowReader};
use crate::ingest::{FirstRow, Ingest, MixtureMember, map_in_order};
use crate::limits::LengthLimit;
use crate::memory::TaskBudget;
use crate::row::Origin;
use crate::settings::{DataConfig, DataSettings, Truncation};
use crate::source::{DataSource, Passage};
use crate::tokenizer::{Encoder, Tokenizer};

/// Refuses settings that would leave some tokens without a loss.
pub fn refuse_masks(settings: &DataSettings) -> Result<()> {
    ensure!(
        !settings.assistant_only_loss && settings.completion_only_loss != Some(true),
        "every token of a stream or a shard is learnt, so assistant_only_loss and \
         completion_only_loss cannot apply: unset them"
    );
    Ok(())
}

/// Passes the token ids of these data sets to `sink`, in order. Each row, or each whole .txt file,
/// ends in EOS.
pub fn tokenise(
    members: Vec<MixtureMember>,
    settings: &DataSettings,
    tokenizer: &Tokenizer,
    vocabulary: usize,
    mut sink: impl FnMut(&[u32]) -> Result<()>,
) -> Result<()> {
    let mut ingest = Ingest {
        prompts: None,
        columns: Default::default(),
        settings,
        task: None,
        tokenizer,
        layout: None,
        processor: None,
        vocabulary,
        budget: &TaskBudget::new(None),
        sharing: None,
        has_chats: false,
        class_names: Vec::new(),
        decoding_bytes: 0,
    };
    let whole = LengthLimit {
        length: usize::MAX,
        keep: Truncation::KeepStart,
    };
    for MixtureMember {
        spec,
        mapping,
        fraction,
    } in members
    {
        ensure!(
            fraction.is_none(),
            "a `fraction` counts rows, and a stream has none: take a slice of {}, as in \
             split='train[:50%]'",
            spec.name
        );
        let Some(passages) = DataSource::resolve(&spec)?.passages()? else {
            ingest.read(&spec, mapping, whole, |block| sink(&block.ids()))?;
            continue;
        };
        let encode = |encoder: &mut Encoder, passage: Result<Passage>| {
            let ids = encode(&passage?, encoder, tokenizer)?;
            if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
                bail!(
                    "{} has the token id {id}, which is beyond the model's vocabulary of {vocabulary}",
                    spec.name
                );
            }
            Ok(ids)
        };
        let new_encoder = || Encoder::new(tokenizer, false);
        map_in_order(passages, new_encoder, encode, |ids| sink(&ids?))?;
    }
    Ok(())
}

fn encode(passage: &Passage, encoder: &mut Encoder, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let mut ids = match passage.is_first {
        true => tokenizer.special_affixes(&passage.text).0.to_vec(),
        false => Vec::new(),
    };
    ids.extend(encoder.encode(&passage.text)?.iter().map(|token| token.id));
    let eos = tokenizer.special_id("eos_token");
    ids.extend(eos.filter(|eos| passage.is_last && ids.last() != Some(eos)));
    Ok(ids)
}

/// The tokens of these data sets, kept on disk.
pub fn corpus(
    members: Vec<MixtureMember>,
    settings: &DataSettings,
    tokenizer: &Tokenizer,
    vocabulary: usize,
) -> Result<Corpus> {
    let names = Vec::from_iter(members.iter().map(|member| member.spec.name.as_str()));
    let name = names.join(" + ").into();
    let (mut kept, mut hash) = (DiskWriter::new()?, Xxh3::new());
    tokenise(members, settings, tokenizer, vocabulary, |ids| {
        hash.update(bytemuck::cast_slice(ids));
        kept.extend(ids)
    })?;
    Ok(Corpus {
        shards: vec![TokenShard {
            name,
            sequences: 1,
            width: kept.len(),
        }],
        storage: CorpusStorage::Text(kept.finish()?),
        fingerprint: hash.digest(),
    })
}

/// The first texts of the training data, about `bytes` in all. Data sets of a mixture give equal shares.
pub fn first_texts(config: &DataConfig, bytes: usize) -> Result<Vec<String>> {
    let settings = &config.data;
    if let Some(name) = &settings.dataset_name {
        ensure!(
            name != SYNTHETIC && Shards::find(name)?.is_none(),
            "{name} is tokens already: name the tokenizer that made them"
        );
    }
    let members = MixtureMember::for_training(config)?;
    let share = bytes.div_ceil(members.len());
    let mut all = Vec::new();
    for member in members {
        let mut left = share;
        for text in texts(member, settings)? {
            let mut text = text?;
            text.truncate(text.ceil_char_boundary(left));
            left = left.saturating_sub(text.len());
            all.push(text);
            if left == 0 {
                break;
            }
        }
    }
    Ok(all)
}

fn texts<'a>(
    member: MixtureMember,
    settings: &'a DataSettings,
) -> Result<Box<dyn Iterator<Item = Result<String>> + 'a>> {
    let source = DataSource::resolve(&member.spec)?;
    if settings.token_stream
        && let Some(passages) = source.passages()?
    {
        return Ok(Box::new(passages.map(|passage| Ok(passage?.text))));
    }
    let (mut chunks, tokenizer) = (source.chunks(), Tokenizer::bytes());
    let FirstRow { reader, chunk, .. } =
        FirstRow::find(&member.spec, &mut chunks, settings, |row| {
            RowReader::new(row, member.mapping.clone(), settings, &tokenizer)
        })?;
    let rows = (iter::once(Ok(chunk)).chain(chunks))
        .flat_map(|chunk| chunk.map_or_else(|error| vec![Err(error)], |it| it.rows().collect()))
        .filter(|row| !row.as_ref().is_ok_and(|row| row.is_empty()));
    let texts = rows.map(move |row| {
        let row = row?;
        let reading = reader.read(row.fields);
        (reading.and_then(|it| text_of(it.record))).context(row.origin)
    });
    // Bad rows are skipped silently here, because the pass that tokenises the data reports them.
    let is_skipped = |error: &anyhow::Error| settings.skip_bad_rows && error.is::<Origin>();
    Ok(Box::new(
        texts.filter(move |text| !text.as_ref().is_err_and(is_skipped)),
    ))
}

fn text_of(record: Record) -> Result<String> {
    Ok(match record {
        Record::Text(text) => text,
        Record::Completion { prompt, completion } => prompt + &completion,
        Record::Chat { conversation, .. } => {
            let contents = (conversation.messages.iter()).map(|message| &message["content"]);
            Vec::from_iter(contents.filter_map(Value::as_str)).join("\n")
        }
        Record::Tokens { .. } => {
            bail!("the row is tokens already: name the tokenizer that made them")
        }
    })
}
