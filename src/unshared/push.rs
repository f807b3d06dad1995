//! Getting a job's code to the host.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::{Attempt, JobId, Spec, ToSync, files};
use gpudibs_policy::count;
use gpudibs_pool::{account, digest, side_by_side};
use gpudibs_remote::git;
use gpudibs_remote::unshared::{CodeWish, Errand, Tidings, Tree};

use super::rsync::Rsync;
use super::{Proxy, secrets};
use crate::code::{self, Item, Rules};
use crate::failure::{Failure, Result};
use crate::output;
use crate::ssh::Trouble;

/// A larger file is told from another by its size and time.
const READ_UP_TO: u64 = 256 << 10;

pub struct Pushed {
    pub tree: Tree,
    /// The code's root here, and the way from there to the workdir.
    pub root: PathBuf,
    pub inside: PathBuf,
}

/// The name by which a host ties the job to its version of the code.
pub fn pin_of(spec: &Spec) -> Option<String> {
    code_of(spec).ok().map(|(root, _)| pin(spec, &root))
}

fn pin(spec: &Spec, root: &Path) -> String {
    let push = spec.sync.as_ref().map_or(spec.job_id.as_str(), |sync| &sync.push);
    digest(format!("{push} {}", root.display()).as_bytes())
}

/// The code's root, and the way from there to the workdir.
fn code_of(spec: &Spec) -> Result<(PathBuf, PathBuf)> {
    let recorded = |sync: &ToSync| Ok((sync.code_root.as_path().into(), sync.inside.as_path().into()));
    spec.sync.as_ref().map_or_else(|| code::locate(spec.workdir.path.as_path()), recorded)
}

impl Proxy<'_> {
    /// Sends nothing if the host has this version, or has had the code for another job of the same command.
    pub(super) fn push(&mut self, spec: &Spec) -> Result<Pushed, Trouble> {
        let (root, inside) = code_of(spec).map_err(|failure| Trouble::from(&failure))?;
        let wish = CodeWish {
            sync_path: self.host.sync_path.clone(),
            user: account::my_name(),
            project: JobId::safe_name(&root.file_name().unwrap_or_default().to_string_lossy()),
            pin: pin(spec, &root),
            version: None,
            git: None,
        };
        let known = self.pinned.contains(&wish.pin).then(|| self.errand(Errand::FindCode(wish.clone())));
        let tree = match known.transpose()? {
            Some(Tidings::HasCode(tree)) => tree,
            _ => self.find_or_send(spec, &root, wish.clone())?,
        };
        self.pinned.insert(wish.pin);
        Ok(Pushed { tree, root, inside })
    }

    fn find_or_send(&mut self, spec: &Spec, root: &Path, mut wish: CodeWish) -> Result<Tree, Trouble> {
        let source = spec.snapshot.as_ref().map_or(root, |snapshot| snapshot.copy.as_path());
        let first =
            Attempt::open(&self.pool.jobs()?, &spec.job_id.attempt(1))?.filter(|_| spec.snapshot.is_none());
        let submitted = spec.git_commit.as_deref().zip(first.and_then(|first| first.written_at(files::SPEC)));
        let items = std::thread::scope(|scope| {
            let git = spec.git_commit.as_ref().map(|_| scope.spawn(|| git::state(source, submitted)));
            let items = self.code_in(source, spec);
            wish.git = git.and_then(|git| git.join().ok());
            items
        });
        wish.version = items.as_ref().ok().map(|items| version(source, items));
        let (draft, basis, items) = match (self.errand(Errand::FindCode(wish.clone()))?, items) {
            (Tidings::HasCode(tree), _) => return Ok(tree),
            (_, Err(failure)) => return Err(Trouble::from(&failure)),
            (Tidings::LacksRsync, _) => return Err(Rsync::missing_on(&self.host)),
            (Tidings::WantsCode { draft, basis }, Ok(items)) => (draft, basis, items),
            _ => return Err(Trouble::OffTopic),
        };
        let files = count(items.iter().filter(|item| !item.about.is_dir()).count(), "file");
        let what = if basis.is_some() { "what is new in" } else { "all of" };
        output::say(format!("sending {what} {} to {} ({files})", root.display(), self.host.name));
        let names = Vec::from_iter(items.iter().map(|item| item.path.as_path()));
        let sent = self.rsync().send(source, &names, draft.as_path(), basis.as_ref().map(|it| it.as_path()));
        sent.inspect_err(|_| drop(self.errand(Errand::DropCode)))
            .map_err(|fault| fault.trouble("send the code"))?;
        // What was edited meanwhile is of no version.
        let now = self.code_in(source, spec).ok().map(|items| version(source, &items));
        wish.version.take_if(|version| now.as_ref() != Some(version));
        match self.errand(Errand::KeepCode(wish))? {
            Tidings::HasCode(tree) => Ok(tree),
            _ => Err(Trouble::Dropped("while the code was being sent".into())),
        }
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
        let mut items = code::list(self.pool, source, &rules)?;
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
            output::warn(format!(
                "not sent to {}, as they look like secrets: {}; `include` under [sync] in pool.toml sends one",
                self.host.name,
                held_back.join(", ")
            ));
        }
        if spec.snapshot.is_some() {
            // It links to what it has left out.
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
    digest(side_by_side(items, one).concat().as_bytes())
}
