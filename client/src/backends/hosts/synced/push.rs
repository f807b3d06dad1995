//! Getting a job's code to the host.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::{Attempt, JobId, Spec, files, git};
use gpudibs_policy::count;
use gpudibs_pool::{account, digest, parallel_map};
use gpudibs_protocol::synced::{CodeLookup, CodeVersion, DropCode, FindCode, KeepCode, Tree};

use super::host::SyncedHost;
use super::rsync::Rsync;
use super::secrets;
use crate::backends::hosts::ssh::HostError;
use crate::code::{self, Item, Rules};
use crate::failure::{Failure, Result};

/// Files up to this size count towards the code's version by content, and larger ones by size and change time.
const READ_UP_TO: u64 = 256 << 10;

pub struct Pushed {
    pub tree: Tree,
    /// The code's root on this machine. `inside` is the workdir's path relative to it.
    pub root: PathBuf,
    pub inside: PathBuf,
}

impl SyncedHost {
    /// Sends nothing if the host has this version, or has had the code for another job of the same command.
    pub(super) fn push(&mut self, spec: &Spec) -> Result<Pushed, HostError> {
        let (root, inside) = code::code_of(spec).map_err(|failure| HostError::from(&failure))?;
        let code = CodeVersion {
            sync_path: self.host.sync_path.clone(),
            user: account::my_name(),
            project: JobId::safe_name(&root.file_name().unwrap_or_default().to_string_lossy()),
            pin: code::pin(spec, &root),
            version: None,
            git: None,
        };
        let known = self.pinned.contains(&code.pin).then(|| self.ask(FindCode(code.clone())));
        let tree = match known.transpose()? {
            Some(CodeLookup::Found(tree)) => tree,
            _ => self.find_or_send(spec, &root, code.clone())?,
        };
        self.pinned.insert(code.pin);
        Ok(Pushed { tree, root, inside })
    }

    fn find_or_send(&mut self, spec: &Spec, root: &Path, mut code: CodeVersion) -> Result<Tree, HostError> {
        let source = spec.snapshot.as_ref().map_or(root, |snapshot| snapshot.copy.as_path());
        let first =
            Attempt::open(&self.pool.jobs()?, &spec.job_id.attempt(1))?.filter(|_| spec.snapshot.is_none());
        let submitted = spec.git_commit.as_deref().zip(first.and_then(|first| first.written_at(files::SPEC)));
        let items = std::thread::scope(|scope| {
            let git = spec.git_commit.as_ref().map(|_| scope.spawn(|| git::state(source, submitted)));
            let items = self.code_in(source, spec);
            code.git = git.and_then(|git| git.join().ok());
            items
        });
        code.version = items.as_ref().ok().map(|items| version(source, items));
        let (draft, basis, items) = match (self.ask(FindCode(code.clone()))?, items) {
            (CodeLookup::Found(tree), _) => return Ok(tree),
            (_, Err(failure)) => return Err(HostError::from(&failure)),
            (CodeLookup::NoRsync, _) => return Err(Rsync::missing_on(&self.host)),
            (CodeLookup::Wanted { draft, basis }, Ok(items)) => (draft, basis, items),
            _ => return Err(HostError::Nonsense),
        };
        let files = count(items.iter().filter(|item| !item.about.is_dir()).count(), "file");
        let what = if basis.is_some() { "what is new in" } else { "all of" };
        self.context.note(format!("sending {what} {} to {} ({files})", root.display(), self.host.name));
        let names = Vec::from_iter(items.iter().map(|item| item.path.as_path()));
        let sent = self.rsync().send(source, &names, draft.as_path(), basis.as_ref().map(|it| it.as_path()));
        // If the host cannot be told, it drops the draft when the connection closes.
        sent.inspect_err(|_| drop(self.ask(DropCode))).map_err(|fault| fault.error("send the code"))?;
        // If the code was edited during the transfer, the host's copy matches no version, and is kept without one.
        let now = self.code_in(source, spec).ok().map(|items| version(source, &items));
        code.version.take_if(|version| now.as_ref() != Some(version));
        self.ask(KeepCode(code))?.ok_or_else(|| HostError::Dropped("while the code was being sent".into()))
    }

    pub(super) fn code_in(&self, source: &Path, spec: &Spec) -> Result<Vec<Item>> {
        let original = spec.snapshot.as_ref().map_or(source, |snapshot| snapshot.original.as_path());
        if original.canonicalize().is_ok_and(|root| code::holds_home(&root)) {
            return Err(Failure::usage(format!(
                "{} is not sent, since your keys and settings are in it",
                original.display()
            ))
            .hint("submit from a project's folder, or name one with --workdir"));
        }
        let settings = &self.pool.settings.sync;
        let rules = Rules {
            purpose: "a push",
            most_mb: settings.max_mb,
            exclude: &settings.exclude,
            advice: "put data into .gitignore or sync.exclude, or raise sync.max_mb",
        };
        let mut items = code::list(&self.pool, source, &rules)?;
        let included = code::patterns(source, "sync.include", &settings.include)?;
        let is_included = |item: &Item| included.matched_path_or_any_parents(&item.path, false).is_ignore();
        if !settings.include.is_empty() {
            items.extend(code::ignored_files(source, &items)?.into_iter().filter(is_included));
        }
        let is_secret = |item: &mut Item| {
            item.about.is_file()
                && !item.is_tracked
                && !is_included(item)
                && secrets::looks_secret(source, &item.path)
        };
        let held_back =
            Vec::from_iter(items.extract_if(.., is_secret).map(|item| item.path.display().to_string()));
        if !held_back.is_empty() {
            self.context.warn(format!(
                "not sent to {}, as they look like secrets: {}; `include` under [sync] in pool.toml sends one",
                self.host.name,
                held_back.join(", ")
            ));
        }
        if spec.snapshot.is_some() {
            // A snapshot has links to the original for what it did not copy. Those links are not sent.
            let original = |item: &Item| original.join(&item.path);
            items.retain(|item| {
                !item.about.is_symlink()
                    || fs::read_link(source.join(&item.path)).ok() != Some(original(item))
            });
        }
        Ok(items)
    }
}

fn version(root: &Path, items: &[Item]) -> String {
    let one = |Item { path, about, .. }: &Item| {
        let content = match about {
            it if it.is_symlink() => {
                fs::read_link(root.join(path)).ok().map(|to| to.as_os_str().as_bytes().into())
            }
            it if it.is_dir() => Some(Vec::new()),
            it => (it.len() <= READ_UP_TO).then(|| fs::read(root.join(path)).ok()).flatten(),
        };
        let by_time = || format!("{:?}", (about.len(), about.ctime(), about.ctime_nsec())).into_bytes();
        digest(
            &[
                path.as_os_str().as_bytes(),
                &[0],
                &about.mode().to_le_bytes(),
                &content.unwrap_or_else(by_time),
            ]
            .concat(),
        )
    };
    digest(parallel_map(items, one).concat().as_bytes())
}
