//! `--snapshot`: a [frozen tree](gpudibs_jobs::frozen) of the code as it is now, in `users/<user>/snapshots/`.

mod copy;
mod git_dir;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_jobs::{Attempt, Dependency, JobOutcome, Launcher, Snapshot, Spec, import_paths};
use gpudibs_pool::{OrLog, OsText, Timestamp, folders, random_hex, record};

use crate::code::{self, Item, Rules};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::script_paths;

pub const FOLDER: &str = "snapshots";

/// Beside a snapshot, while more jobs may be submitted to run in it: the process that submits them.
pub fn submitter_file(snapshot: &str) -> String {
    format!(".{snapshot}.submitter")
}

/// The copies that one command makes: one for each tree of code.
pub struct Snapshots<'a> {
    context: &'a Context,
    /// By the original's root.
    trees: BTreeMap<PathBuf, Tree>,
    /// The names of the copies.
    made: Vec<String>,
    /// The dependencies that were looked at last, with the originals of their snapshots.
    followed: (Vec<Dependency>, BTreeSet<PathBuf>),
    /// The dependencies that were last found to have lost no output to `prune`.
    checked: Vec<Dependency>,
    said: BTreeSet<String>,
}

struct Tree {
    items: Vec<Item>,
    copy: Option<PathBuf>,
    /// Where the copy has the packages that are installed as editable.
    editable: Vec<PathBuf>,
}

impl<'a> Snapshots<'a> {
    pub fn new(context: &'a Context) -> Snapshots<'a> {
        Snapshots {
            context,
            trees: BTreeMap::new(),
            made: Vec::new(),
            followed: Default::default(),
            said: BTreeSet::new(),
            checked: Vec::new(),
        }
    }

    /// Refuses what cannot be frozen, before anything is copied or submitted. Returns the code's root and the way
    /// from there to the workdir, if the job is to have a snapshot.
    pub fn check(&mut self, is_asked: bool, spec: &Spec) -> Result<Option<(PathBuf, PathBuf)>> {
        self.refuse_pruned_output(&spec.after)?;
        if !is_asked && self.originals_of(&spec.after)?.is_empty() {
            return Ok(None);
        }
        let (root, inside) = code::locate(spec.workdir.path.as_path())?;
        if !is_asked && !self.followed.1.contains(&root) {
            return Ok(None);
        } else if !is_asked {
            self.say("it depends on a job that runs from a snapshot, and so gets one too, with that job's output in it".into());
        }
        refuse_editable_install(spec)?;
        if !self.trees.contains_key(&root) {
            let most_mb = self.context.pool.settings.limits.snapshot_mb();
            let rules = Rules {
                purpose: "a snapshot",
                most_mb,
                exclude: &[],
                advice: "put data into .gitignore: it stays reachable",
            };
            self.trees.insert(
                root.clone(),
                Tree {
                    items: code::list(&self.context.pool, &root, &rules)?,
                    copy: None,
                    editable: Vec::new(),
                },
            );
        }
        Ok(Some((root, inside)))
    }

    /// Gives the job its snapshot, if it is to have one, and leads its command there. One that it had is replaced.
    pub fn take(&mut self, is_asked: bool, spec: &mut Spec, environment: &Environment) -> Result<()> {
        let Some((root, inside)) = self.check(is_asked, spec)? else { return Ok(()) };
        let known = self.trees.get(&root).and_then(|tree| tree.copy.clone());
        let copy = known.clone().map_or_else(|| self.freeze(&root), Ok)?;
        let snapshot = Snapshot {
            workdir: OsText::new(copy.join(inside).components().collect::<PathBuf>()),
            copy: OsText::new(copy),
            original: OsText::new(&root),
            is_exclusive: false,
            since_attempt: (spec.attempt > 1).then_some(spec.attempt),
        };
        let (old, mut turned) = (spec.snapshot.replace(snapshot.clone()), Vec::new());
        script_paths::turn(spec, |path| {
            let in_old_copy = old.as_ref().and_then(|old| path.strip_prefix(old.copy.as_path()).ok());
            let path = in_old_copy.map_or_else(|| path.into(), |inside| root.join(inside));
            snapshot.counterpart(&path).inspect(|_| turned.push(("the command", path.clone())))
        });
        if known.is_none() {
            let redirection = import_paths::redirect(spec, environment)?;
            turned.extend(redirection.turned);
            self.trees.entry(root.clone()).and_modify(|tree| tree.editable = redirection.editable);
        }
        if let Some(word) =
            self.trees.get(&root).and_then(|tree| import_paths::bypass_of(spec, &tree.editable))
        {
            return Err(Failure::usage(format!("with `{word}`, the job would import your editable install from the checkout, not from the snapshot"))
    .hint("keep the variable, as in PYTHONPATH=src:$PYTHONPATH, and leave out Python's -I and -E"));
        }
        for (source, path) in turned {
            self.say(format!("  {} leads into the snapshot, for {source}", path.display()));
        }
        Ok(())
    }

    fn freeze(&mut self, original: &Path) -> Result<PathBuf> {
        let (all, name) = (
            self.context.pool.my_folder(FOLDER)?,
            format!("{}_{}", Timestamp::now().compact(), &random_hex()[..8]),
        );
        all.replace(&submitter_file(&name), &record::encode(&Launcher::myself()))?;
        self.made.push(name.clone());
        // Closed to others, since the code may have been so by its parent folder.
        let folder = all.make_child(&name, 0o700)?;
        let real = original.canonicalize().unwrap_or_else(|_| original.into());
        let root = folder.path().join(real.file_name().unwrap_or("code".as_ref()));
        let items = self.trees.get(original).map_or(&[][..], |tree| &tree.items);
        // If this fails too, `prune` finds what is left.
        let linked = copy::freeze(original, items, &root)
            .inspect_err(|_| drop(folders::remove_tree(folder.path())))?;
        self.context.note(format!(
            "running from a snapshot of {}, in {}",
            original.display(),
            root.display()
        ));
        self.context.note(
            "  relative output goes there too, except into ignored folders that exist already, which are linked",
        );
        if !linked.is_empty() {
            let largest =
                Vec::from_iter(linked.iter().rev().take(10).map(|item| item.path.display().to_string()));
            let more = if linked.len() > largest.len() {
                format!(" and {} more", linked.len() - largest.len())
            } else {
                String::new()
            };
            self.context.warn(format!(
                "too large to copy, and so linked: {}{more}; a job that writes to one changes the original",
                largest.join(", ")
            ));
        }
        self.trees.entry(original.into()).and_modify(|tree| tree.copy = Some(root.clone()));
        Ok(root)
    }

    /// A dependant would read the checkout's older version of a file that was deleted with its dependency's snapshot.
    fn refuse_pruned_output(&mut self, after: &[Dependency]) -> Result<()> {
        if self.checked == after {
            return Ok(());
        }
        for Dependency { job, .. } in after {
            if let Some(path) = JobOutcome::outdated_files(&self.context.pool, job)?.first() {
                return Err(Failure::usage(format!(
                    "its dependency {} {} wrote a newer {} into a snapshot that has been pruned",
                    job.name(),
                    job.short(),
                    path.display()
                ))
                .hint("copy that file from the harvest into the checkout, or run the dependency again"));
            }
        }
        self.checked = after.into();
        Ok(())
    }

    /// The checkouts of the snapshots in which these jobs have left output, or may yet.
    fn originals_of(&mut self, after: &[Dependency]) -> Result<&BTreeSet<PathBuf>> {
        if self.followed.0 != after {
            let (jobs, mut originals, mut are_empty) =
                (self.context.pool.jobs()?, BTreeSet::new(), BTreeSet::new());
            for dependency in after {
                let Some(last) =
                    Attempt::last_of(&jobs, &dependency.job)?.filter(|attempt| attempt.is_mine())
                else {
                    continue;
                };
                let Some(Snapshot { original, copy, .. }) = last.spec()?.snapshot else { continue };
                let is_over = last.job_state()?.is_finished();
                let has_output = || {
                    FrozenTree::around(copy.as_path())
                        .and_then(|tree| tree.output())
                        .is_ok_and(|files| !files.is_empty())
                };
                if !originals.contains(original.as_path())
                    && (!is_over || (are_empty.insert(copy.0.clone()) && has_output()))
                {
                    originals.insert(original.0.into());
                }
            }
            self.followed = (after.into(), originals);
        }
        Ok(&self.followed.1)
    }

    /// Reports the line only once, however many jobs cause it.
    fn say(&mut self, line: String) {
        if self.said.insert(line.clone()) {
            self.context.note(line);
        }
    }
}

impl Drop for Snapshots<'_> {
    /// A file that stays is passed over once this process is gone.
    fn drop(&mut self) {
        for name in &self.made {
            self.context
                .pool
                .my_folder(FOLDER)
                .and_then(|all| all.remove(&submitter_file(name)))
                .or_log("remove a snapshot's mark");
        }
    }
}

/// Refuses an editable install. It would repoint the user's environment at the copy, unless the job makes its own.
fn refuse_editable_install(spec: &Spec) -> Result<()> {
    let commands = import_paths::commands_of(spec);
    let has = |words: &[std::ffi::OsString], wanted: &[&str]| {
        words.iter().any(|word| wanted.iter().any(|it| word == it))
    };
    let installs = commands.iter().any(|words| {
        (has(words, &["install"]) && has(words, &["-e", "--editable"]))
            || (has(words, &["setup.py"]) && has(words, &["develop"]))
    });
    if installs && !commands.iter().any(|words| has(words, &["venv", "virtualenv", "create"])) {
        return Err(Failure::usage(
            "an editable install in a snapshot would point your environment at the copy for good",
        )
        .hint("install it once in the checkout: the job then imports the copy"));
    }
    Ok(())
}
