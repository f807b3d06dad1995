//! Making a job import from its frozen tree, where its environment points at the checkout.
//!
//! `launch.sh` asks for this after the activation, since only then is it known which environment the job has.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use gpudibs_pool::text::{self, quote};
use gpudibs_pool::{Dir, Result, WithPath};

use crate::environment::Environment;
use crate::frozen::{self, FrozenTree};
use crate::{Activation, Attempt, Command, Snapshot, Spec, shell_text};

/// Variables that list where programs and modules are looked for.
pub const SEARCH_PATHS: [&str; 7] =
    ["PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "JULIA_LOAD_PATH", "JULIA_PROJECT", "NODE_PATH", "PERL5LIB"];
/// Words after `uv` that would repoint a venv at the folder in which they run, whatever `UV_NO_SYNC` says.
const UV_SYNCS: [&str; 3] = ["sync", "add", "remove"];

/// A script that comes before uv on the `PATH`, to catch a sync that a Makefile or a program starts.
const UV_WRAPPER: &str = r#"#!/bin/sh
for word; do
    case $word in run) break ;; sync | add | remove) mkdir -p "$gpudibs_uv_venv" ;; esac
done
[ ! -d "$gpudibs_uv_venv" ] || export UV_PROJECT_ENVIRONMENT="$gpudibs_uv_venv"
exec "$gpudibs_uv" "$@"
"#;

#[derive(Default)]
pub struct Redirection {
    pub variables: Vec<(&'static str, OsString)>,
    /// Each path into the checkout that the job no longer follows, with what had named it.
    pub turned: Vec<(&'static str, PathBuf)>,
    /// The folders that were added to `PYTHONPATH`, in place of editable installs.
    pub editable: Vec<PathBuf>,
}

/// The exports for `launch.sh`, from the environment of this process.
pub fn exports(job_dir: &Path) -> Result<Vec<u8>> {
    let spec = Attempt::at(job_dir)?.spec()?;
    let variables = redirect(&spec, &std::env::vars_os().collect())?.variables;
    Ok(variables
        .iter()
        .flat_map(|(name, value)| [b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat())
        .collect())
}

/// The list with each entry replaced that has a counterpart. `None` if none has.
pub fn turn_list(list: &OsStr, mut counterpart: impl FnMut(&Path) -> Option<PathBuf>) -> Option<OsString> {
    let entries = std::env::split_paths(list).map(|entry| counterpart(&entry).unwrap_or(entry));
    std::env::join_paths(entries).ok().filter(|turned| turned != list)
}

pub fn redirect(spec: &Spec, environment: &Environment) -> Result<Redirection> {
    let mut redirection = Redirection::default();
    let Some(snapshot) = &spec.snapshot else { return Ok(redirection) };
    let commands = commands_of(spec);
    let mut editable = Vec::new();
    for package in environments(spec, snapshot, environment, &commands)
        .iter()
        .flat_map(|prefix| editable_installs(prefix))
    {
        if let Some(folder) = package.import_folder(snapshot)?.filter(|folder| !editable.contains(folder)) {
            redirection.turned.push(("an editable install", package.path));
            editable.push(folder);
        }
    }
    for name in SEARCH_PATHS {
        let old = environment.get(OsStr::new(name)).filter(|list| !list.is_empty());
        let note = |entry: &Path| {
            snapshot.counterpart(entry).inspect(|_| redirection.turned.push((name, entry.into())))
        };
        let mut new = old.and_then(|list| turn_list(list, note));
        if name == "PYTHONPATH" && !editable.is_empty() {
            let listed = new.as_ref().or(old).into_iter().flat_map(std::env::split_paths);
            new = std::env::join_paths(listed.chain(editable.clone())).ok();
        }
        redirection.variables.extend(new.map(|list| (name, list)));
    }
    protect_uv_project(snapshot, environment, &commands, &mut redirection.variables)?;
    redirection.editable = editable;
    Ok(redirection)
}

/// The words of each simple command that the job is known to run: in its setup, its command, and the shell
/// scripts in its workdir that those name.
pub fn commands_of(spec: &Spec) -> Vec<Vec<OsString>> {
    let split = |text: &[u8]| {
        shell_text::commands(text)
            .into_iter()
            .map(|words| Vec::from_iter(words.into_iter().map(|word| word.value)))
    };
    let mut commands = Vec::from_iter(spec.setup.iter().flat_map(|setup| split(setup.as_bytes())));
    match &spec.command {
        Command::Shell(text) => commands.extend(split(text.as_bytes())),
        Command::Argv(words) => commands.push(words.iter().map(|word| word.0.clone()).collect()),
    }
    let inner = commands
        .iter()
        .flat_map(|words| shell_text::positions_in(words).into_iter().map(|at| words[at].clone()));
    let inner = Vec::from_iter(inner);
    commands.extend(inner.iter().flat_map(|text| split(text.as_encoded_bytes())));
    let scripts = commands.iter().flatten().filter(|word| word.as_encoded_bytes().ends_with(b".sh"));
    let for_slurm = match &spec.command {
        Command::Argv(words) if spec.script.is_some() => words.first().map(|path| &path.0),
        _ => None,
    };
    let paths = scripts.chain(for_slurm).map(|name| spec.run_dir().as_path().join(name));
    let scripts =
        Vec::from_iter(paths.filter(|path| path.is_file()).filter_map(|path| text::read(&path).ok()));
    commands.extend(scripts.iter().flat_map(|script| split(script.as_bytes())));
    commands
}

/// `uv run` and `uv sync` would repoint the user's own venv at the copy, so they are not run on it. Adds to the
/// variables, whose `PATH` must be final.
fn protect_uv_project(
    snapshot: &Snapshot,
    environment: &Environment,
    commands: &[Vec<OsString>],
    variables: &mut Vec<(&'static str, OsString)>,
) -> Result<()> {
    let copy = snapshot.copy.as_path();
    let venv = environment.get(OsStr::new("UV_PROJECT_ENVIRONMENT")).map_or(Path::new(".venv"), Path::new);
    let projects = snapshot.workdir.as_path().ancestors().take_while(|folder| folder.starts_with(copy));
    let below = fs::read_dir(copy).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_the_users = |folder: PathBuf| {
        folder.join("pyproject.toml").exists() && (folder.join(venv).is_symlink() || venv.is_absolute())
    };
    if !projects.map(PathBuf::from).chain(below).any(is_the_users) {
        return Ok(());
    }
    let folder = FrozenTree::folder_around(copy);
    let own_venv = OsString::from(folder.join(".gpudibs-venv"));
    let syncs = |pair: &[OsString]| {
        shell_text::program_name(&pair[0]) == "uv" && UV_SYNCS.iter().any(|verb| pair[1] == *verb)
    };
    if commands.iter().any(|words| words.windows(2).any(syncs)) {
        variables.push(("UV_PROJECT_ENVIRONMENT", own_venv));
        return Ok(());
    }
    variables.push(("UV_NO_SYNC", "1".into()));
    let turned = variables.iter().find(|(name, _)| *name == "PATH").map(|(_, list)| list);
    let path = turned.or(environment.get(OsStr::new("PATH"))).cloned().unwrap_or_default();
    let found = which::which_in_all("uv", Some(&path), copy)
        .into_iter()
        .flatten()
        .find(|uv| !uv.iter().any(|part| part == frozen::IMPORTS));
    let Some(uv) = found else { return Ok(()) };
    let wrappers = Dir::open(folder)?.ensure_child(frozen::IMPORTS, 0o755)?.ensure_child(".bin", 0o755)?;
    wrappers.publish_once("uv", UV_WRAPPER.as_bytes(), 0o755)?;
    let path = [wrappers.path().as_os_str(), &path].join(OsStr::new(":"));
    variables.extend([("PATH", path), ("gpudibs_uv", uv.into()), ("gpudibs_uv_venv", own_venv)]);
    Ok(())
}

/// The part of a job's commands that would keep Python from these folders of the copy, which `PYTHONPATH` leads it to.
pub fn bypass_of(spec: &Spec, editable: &[PathBuf]) -> Option<String> {
    if editable.is_empty() {
        return None;
    }
    let workdir = spec.run_dir().as_path();
    let keeps_them = |list: &str| {
        let folder = |entry: &str| workdir.join(entry.replace("${PWD}", ".").replace("$PWD", "."));
        list.contains("PYTHONPATH")
            || editable.iter().all(|wanted| list.split(':').any(|entry| folder(entry) == *wanted))
    };
    // The setup text runs before the variable is set.
    let commands = commands_of(&Spec { setup: None, ..spec.clone() });
    commands.iter().find_map(|words| {
        let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
        let replaces =
            words.iter().find(|word| word.strip_prefix("PYTHONPATH=").is_some_and(|list| !keeps_them(list)));
        let after_python = words
            .iter()
            .skip_while(|word| !shell_text::program_name(word.as_ref().as_ref()).starts_with("python"))
            .skip(1);
        let ignores = after_python
            .take_while(|word| word.starts_with('-'))
            .find(|word| ["-I", "-E"].contains(&word.as_ref()));
        replaces.or(ignores).map(ToString::to_string)
    })
}

/// The prefixes of the Python environments that the job may use.
fn environments(
    spec: &Spec,
    snapshot: &Snapshot,
    environment: &Environment,
    commands: &[Vec<OsString>],
) -> BTreeSet<PathBuf> {
    let (variable, workdir) = (|name: &str| environment.get(OsStr::new(name)), snapshot.workdir.as_path());
    let home = variable("HOME").map(PathBuf::from).unwrap_or_default();
    let mut prefixes = BTreeSet::from([home.join(".local")]);
    prefixes.extend(
        ["VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT", "PYTHONUSERBASE"]
            .into_iter()
            .filter_map(variable)
            .map(|it| workdir.join(it)),
    );
    let on_path =
        variable("PATH").into_iter().flat_map(std::env::split_paths).map(|folder| folder.join("python3"));
    let named = commands.iter().flatten().map(|word| {
        let in_home =
            ["~", "$HOME", "${HOME}"].into_iter().find_map(|start| Path::new(word).strip_prefix(start).ok());
        in_home.map_or_else(|| workdir.join(word), |rest| home.join(rest))
    });
    let activated = spec.activation.iter().map(|activation| match activation {
        Activation::Venv(script) => script.as_path().into(),
        Activation::Conda(prefix) => prefix.as_path().join("bin/python"),
    });
    for program in on_path.chain(named).chain(activated).filter(|program| program.exists()) {
        prefixes.extend(
            program
                .parent()
                .filter(|folder| folder.ends_with("bin"))
                .and_then(Path::parent)
                .map(PathBuf::from),
        );
    }
    // `conda activate NAME` in the job's own text comes too late for its variables to be seen.
    let by_name = commands
        .iter()
        .flat_map(|words| words.windows(2))
        .filter(|pair| ["activate", "-n", "--name"].iter().any(|word| pair[0] == *word));
    prefixes.extend(by_name.filter_map(|pair| crate::conda::usual_prefix(Path::new(&pair[1]))));
    for folder in workdir.ancestors().take_while(|folder| folder.starts_with(snapshot.copy.as_path())) {
        let links = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|it| it.is_symlink()));
        prefixes.extend(links.map(|entry| entry.path()).filter(|path| frozen::is_environment(path)));
    }
    prefixes
}

/// What `pip install -e` or its like has pointed an environment at.
struct Editable {
    path: PathBuf,
    /// The name under which that is imported. `None` for a folder that has packages in it.
    name: Option<String>,
}

fn editable_installs(prefix: &Path) -> Vec<Editable> {
    let pattern = format!("{}/lib/python3*/site-packages", glob::Pattern::escape(&prefix.to_string_lossy()));
    let entries = glob::glob(&pattern)
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|site| fs::read_dir(site).into_iter().flatten().flatten());
    let mut found = Vec::new();
    for entry in entries {
        let (file, content) = (entry.file_name().to_string_lossy().into_owned(), || {
            text::read(&entry.path()).unwrap_or_default()
        });
        if file.ends_with(".pth") {
            let lines = content();
            found.extend(
                lines
                    .lines()
                    .filter(|line| line.starts_with('/'))
                    .map(|line| Editable { path: line.trim_end().into(), name: None }),
            );
        } else if file.ends_with(".py")
            && (file.starts_with("__editable__") || file.starts_with("_editable_impl_"))
        {
            found.extend(mapped_in(&content()));
        }
    }
    found
}

/// The finder module of setuptools or of hatch has each package's name in quotes, and then its path.
fn mapped_in(finder: &str) -> Vec<Editable> {
    let lines = finder.lines().filter(|line| line.starts_with("MAPPING") || line.contains(".map_module("));
    let quoted = Vec::from_iter(lines.flat_map(|line| line.split('\'').skip(1).step_by(2)));
    let package = |pair: &[&str]| Editable {
        path: pair[1].trim_end_matches("/__init__.py").into(),
        name: Some(pair[0].into()),
    };
    quoted.chunks_exact(2).map(package).collect()
}

impl Editable {
    /// The folder for `PYTHONPATH` in which the copy has this package.
    fn import_folder(&self, snapshot: &Snapshot) -> Result<Option<PathBuf>> {
        // setuptools names a module without its ending.
        let copied = snapshot
            .counterpart(&self.path)
            .or_else(|| snapshot.counterpart(&self.path.with_extension("py")));
        let (Some(copied), Some(name)) = (copied.clone(), &self.name) else { return Ok(copied) };
        if copied.file_stem().is_some_and(|stem| stem == name.as_str()) {
            return Ok(copied.parent().map(Into::into));
        } else if name.contains(['.', '/']) {
            return Ok(None);
        }
        let links = FrozenTree::folder_around(snapshot.copy.as_path()).join(frozen::IMPORTS);
        let made =
            fs::create_dir_all(&links).and_then(|()| std::os::unix::fs::symlink(&copied, links.join(name)));
        // Another job in this tree may have made it.
        made.or_else(|error| if links.join(name).exists() { Ok(()) } else { Err(error) })
            .with_path("create", links.join(name))?;
        Ok(Some(links))
    }
}
