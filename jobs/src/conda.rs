//! Finding a conda environment, and the shell text that activates it.
//!
//! `launch.sh` asks for this after the setup text, which may be what brings conda. A login over
//! ssh seldom has it on its PATH, so it is looked for in the places where it gets installed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpudibs_policy::InvalidValue;
use gpudibs_pool::text::{self, quote};
use gpudibs_pool::variables;

const PROGRAMS: [&str; 3] = ["conda", "mamba", "micromamba"];
/// Folders in which conda is usually installed, under the home folder and under `/opt`.
const USUAL_ROOTS: [&str; 10] = [
    "miniforge3",
    "miniconda3",
    "anaconda3",
    "mambaforge",
    "miniconda",
    "anaconda",
    "conda",
    "micromamba",
    ".local/share/mamba",
    ".local",
];

/// Text for bash to `eval`, whose status says whether the environment is active.
pub fn activation(name: &OsStr, setting: Option<&Path>) -> Result<Vec<u8>, InvalidValue> {
    let name = Path::new(name);
    let chosen = variables::path(variables::CONDA).or(setting.map(PathBuf::from));
    let programs = chosen.map_or_else(|| programs(name), |program| vec![program]);
    if programs.is_empty() {
        return Err(format!(
            "found no conda, mamba or micromamba to activate {}; name one in {}",
            name.display(),
            variables::CONDA
        )
        .into());
    }
    let prefix = find_prefix(name, &programs)?;
    let mut complaint = None;
    for program in &programs {
        let words: &[&str] = if is_mamba(program) {
            &["shell", "activate", "--shell", "bash"]
        } else {
            &["shell.posix", "activate"]
        };
        match output_of(Command::new(program).args(words).arg(&prefix)) {
            // Evaluating a failed activation succeeds, so the result is checked.
            Ok(text) => {
                return Ok([&text[..], b"\n[ \"$CONDA_PREFIX\" -ef ", &quote(&prefix), b" ]\n"].concat());
            }
            Err(why) => complaint.get_or_insert(format!(
                "{} cannot activate {}: {why}",
                program.display(),
                prefix.display()
            )),
        };
    }
    Err(complaint.unwrap_or_default().into())
}

/// Where an environment of that name lies, if that can be told without asking conda.
pub(crate) fn usual_prefix(name: &Path) -> Option<PathBuf> {
    let in_roots = roots().into_iter().chain(in_home(".conda")).map(|root| root.join("envs").join(name));
    in_roots.chain(registered()).find(|prefix| prefix.ends_with(name) && prefix.is_dir())
}

fn find_prefix(name: &Path, programs: &[PathBuf]) -> Result<PathBuf, InvalidValue> {
    let is_environment = |prefix: &PathBuf| prefix.join("conda-meta").is_dir();
    if name.is_absolute() {
        return Some(name.to_owned())
            .filter(is_environment)
            .ok_or_else(|| format!("there is no conda environment at {}", name.display()).into());
    }
    let roots: Vec<PathBuf> = programs.iter().filter_map(|program| root_of(program)).chain(roots()).collect();
    if name == "base" {
        return roots
            .into_iter()
            .find(is_environment)
            .ok_or_else(|| "found no base conda environment".into());
    }
    let listed = ["CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"].into_iter().filter_map(std::env::var_os);
    let mut folders: Vec<PathBuf> =
        listed.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>()).collect();
    folders.extend(roots.into_iter().chain(in_home(".conda")).map(|root| root.join("envs")));
    let is_it = |prefix: &PathBuf| prefix.ends_with(name) && is_environment(prefix);
    if let Some(prefix) = folders.iter().map(|folder| folder.join(name)).chain(registered()).find(is_it) {
        return Ok(prefix);
    }
    // Slow, but only the program itself knows its `envs_dirs` setting.
    let known = programs.first().map(|program| environments_of(program)).unwrap_or_default();
    known.iter().find(|prefix| is_it(prefix)).cloned().ok_or_else(|| {
        let names = known
            .iter()
            .filter(|prefix| prefix.parent().is_some_and(|parent| parent.ends_with("envs")))
            .filter_map(|prefix| prefix.file_name()?.to_str());
        let nearest = text::nearest(&name.to_string_lossy(), names)
            .map(|nearest| format!("; the nearest is {nearest}"));
        format!("there is no conda environment named {}{}", name.display(), nearest.unwrap_or_default())
            .into()
    })
}

/// Every conda-like program that can be found, the user's own first.
fn programs(name: &Path) -> Vec<PathBuf> {
    let named = ["CONDA_EXE", "MAMBA_EXE"].into_iter().filter_map(variables::path);
    let on_path = PROGRAMS.into_iter().filter_map(|program| which::which(program).ok());
    // An environment lies at its installation's root, or two levels below it.
    let prefixes = name.is_absolute().then(|| name.to_owned()).into_iter().chain(registered());
    let around =
        prefixes.flat_map(|prefix| [prefix.ancestors().nth(2).map(PathBuf::from), Some(prefix)]).flatten();
    let installed = roots()
        .into_iter()
        .chain(around)
        .flat_map(|root| PROGRAMS.map(|program| root.join("bin").join(program)));
    let mut found = Vec::new();
    for program in named.chain(on_path).chain(installed) {
        if program.is_file() && !found.contains(&program) {
            found.push(program);
        }
    }
    found
}

fn roots() -> Vec<PathBuf> {
    let usual = USUAL_ROOTS
        .into_iter()
        .filter_map(in_home)
        .chain(USUAL_ROOTS.map(|root| Path::new("/opt").join(root)));
    variables::path("MAMBA_ROOT_PREFIX").into_iter().chain(usual).collect()
}

fn root_of(program: &Path) -> Option<PathBuf> {
    Some(program.canonicalize().ok()?.ancestors().nth(2)?.to_owned())
}

fn in_home(name: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(name))
}

fn registered() -> Vec<PathBuf> {
    let list = in_home(".conda/environments.txt").and_then(|path| text::read(&path).ok()).unwrap_or_default();
    list.lines().map(|line| PathBuf::from(line.trim())).filter(|prefix| prefix.is_absolute()).collect()
}

fn environments_of(program: &Path) -> Vec<PathBuf> {
    #[derive(serde::Deserialize)]
    struct List {
        envs: Vec<PathBuf>,
    }
    let json = output_of(Command::new(program).args(["env", "list", "--json"])).unwrap_or_default();
    serde_json::from_slice(&json).map(|List { envs }| envs).unwrap_or_default()
}

fn is_mamba(program: &Path) -> bool {
    program.file_name().is_some_and(|name| name.as_bytes().windows(5).any(|part| part == b"mamba"))
}

fn output_of(command: &mut Command) -> Result<Vec<u8>, InvalidValue> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    if !output.status.success() {
        return Err(text::last_line(&output.stderr).unwrap_or_else(|| output.status.to_string()).into());
    }
    Ok(output.stdout)
}
