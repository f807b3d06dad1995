//! The helper on a host without the shared disk, where it keeps a small pool of its own.
//!
//! `claim.json` in the lab's pool still decides who runs an attempt:
//!
//! 1. The supervisor locks and verifies the cards as anywhere, then **offers** its claim, and waits.
//! 2. The launcher links that claim in the lab's pool. Until then it is free to go elsewhere.
//! 3. From then on, whoever **watches** the attempt tells this host that the claim stands, however often. Only
//!    then does the supervisor claim the attempt here, and let it run.
//!
//! A supervisor that hears nothing gives its cards back. Once it is gone and has left no claim here, the
//! attempt has provably not run.

mod code;
mod messages;
mod offer;
mod prune;
mod results;
mod site;
mod watch;

use std::path::PathBuf;

use gpudibs_pool::{OsText, Pool, Result, Timestamp, WithPath, variables};

use crate::probe::Prober;
use crate::supervisor::Standby;

pub(crate) use code::Draft;
pub use messages::*;
pub(crate) use offer::await_word;
pub use site::Site;

/// This program lies in `bin/`, in the account's folder.
pub(crate) fn open(name: &str, pool_toml: &str) -> Result<Pool> {
    let program = crate::entry::own_path().with_path("find", "the helper")?;
    Pool::open_unshared(program.ancestors().nth(2).unwrap_or(&program), name, pool_toml)
}

pub(crate) fn answer(
    pool: &Pool,
    prober: &Prober,
    errand: Errand,
    standby: &mut Option<Standby>,
    draft: &mut Option<Draft>,
) -> Result<Tidings> {
    // A draft lasts for one errand.
    Ok(match (errand, draft.take()) {
        (Errand::FindCode(wish), _) => code::find(pool, &wish, draft)?,
        (Errand::KeepCode(wish), Some(draft)) => Tidings::HasCode(draft.keep(pool, &wish)?),
        (Errand::KeepCode(_) | Errand::DropCode, _) => Tidings::LacksCode,
        (Errand::Offer(cargo, start), _) => {
            Tidings::Start(offer::make(pool, prober, *cargo, &start, standby.take())?)
        }
        (Errand::Watch(watched), _) => watch::all(pool, &watched)?,
        (Errand::ListResults(id), _) => Tidings::Results(results::list(pool, &id)?.into()),
        (Errand::MakeInbox(id), _) => Tidings::Inbox(OsText::new(results::make_inbox(pool, &id)?)),
        (Errand::ReadClock, _) => Tidings::Clock(Timestamp::now()),
        (Errand::PruneCode(request), _) => Tidings::Pruned(prune::prune(pool, &request)?),
        (Errand::Forget(id, token), _) => offer::forget(pool, &id, &token).map(|()| Tidings::Forgotten)?,
    })
}

/// `~/` is this account's home.
fn expand(path: &std::path::Path) -> PathBuf {
    let in_home = || Some(variables::path("HOME")?.join(path.strip_prefix("~").ok()?));
    in_home().unwrap_or_else(|| path.into())
}
