//! Turning the paths in a command that name its program or its script, so that they lead into a frozen tree.
//! Other arguments stay as typed: they may well name where results are to go.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use gpudibs_jobs::import_paths::{SEARCH_PATHS, turn_list};
use gpudibs_jobs::shell_text::{self, Word};
use gpudibs_jobs::{Command, Spec, environment, frozen};
use gpudibs_pool::OsText;
use gpudibs_pool::text::quote;

use crate::paths::in_home;

/// Their first operand is a script, whatever its name. Shells are such programs too.
const INTERPRETERS: [&str; 9] =
    ["python", "pypy", "julia", "Rscript", "perl", "ruby", "node", "lua", "source"];
/// Python modules that run a script.
const RUNNER_MODULES: [&str; 15] = [
    "torch",
    "accelerate",
    "deepspeed",
    "mpi4py",
    "pdb",
    "ipdb",
    "debugpy",
    "cProfile",
    "profile",
    "trace",
    "coverage",
    "pytest",
    "memray",
    "pyinstrument",
    "scalene",
];
/// Options that name the folder from which a program takes the code, each after its program.
const FOLDER_OPTIONS: [(&str, &str); 6] = [
    ("uv", "--directory"),
    ("uv", "--project"),
    ("make", "-C"),
    ("make", "--directory"),
    ("poetry", "-C"),
    ("poetry", "--directory"),
];
/// Words after which another command begins.
const PREFIXES: [&str; 14] = [
    "if", "then", "else", "elif", "while", "until", "do", "{", "!", "time", "exec", "export", "env", "nohup",
];

/// `counterpart` gives the new path for an absolute one, if it has any.
pub fn turn(spec: &mut Spec, counterpart: impl FnMut(&Path) -> Option<PathBuf>) {
    let mut turner = Turner { counterpart };
    spec.setup.iter_mut().for_each(|setup| setup.0 = turner.text(&setup.0));
    match &mut spec.command {
        Command::Shell(text) => text.0 = turner.text(&text.0),
        Command::Argv(words) => {
            let values = Vec::from_iter(words.iter().map(|word| word.0.as_os_str()));
            turner.arguments(&values).into_iter().for_each(|(at, word)| words[at] = OsText(word));
        }
    }
}

struct Turner<F> {
    counterpart: F,
}

impl<F: FnMut(&Path) -> Option<PathBuf>> Turner<F> {
    /// The words of one command that change, by their positions.
    fn arguments(&mut self, words: &[&OsStr]) -> Vec<(usize, OsString)> {
        let is_prefix =
            |word: &&&OsStr| PREFIXES.iter().any(|prefix| **word == *prefix) || is_assignment(word);
        let program = words.iter().take_while(is_prefix).count();
        let mut changes = Vec::new();
        for (at, (name, list)) in
            words[..program].iter().enumerate().filter_map(|(at, word)| Some((at, environment::split(word)?)))
        {
            let list = SEARCH_PATHS
                .iter()
                .any(|known| name == *known)
                .then(|| turn_list(&list, &mut self.counterpart))
                .flatten();
            changes.extend(list.map(|list| (at, [name, list].join(OsStr::new("=")))));
        }
        let names_folder = |at: &usize| {
            let name = words.get(program).map_or("", |word| shell_text::program_name(word));
            FOLDER_OPTIONS.iter().any(|(known, option)| name == *known && words[at - 1] == *option)
        };
        let script = program_and_script(&words[program..]).into_iter().map(|at| program + at);
        for at in script.chain((1..words.len()).filter(names_folder)) {
            changes.extend((self.counterpart)(Path::new(words[at])).map(|path| (at, path.into())));
        }
        for at in shell_text::positions_in(words) {
            changes
                .extend(Some(self.text(words[at])).filter(|text| text != words[at]).map(|text| (at, text)));
        }
        changes.sort();
        changes.dedup_by_key(|(at, _)| *at);
        changes
    }

    fn text(&mut self, text: &OsStr) -> OsString {
        let mut turned = text.as_bytes().to_vec();
        // From the back, so that the positions of the others stay.
        for words in shell_text::commands(text.as_bytes()).iter().rev() {
            let values = Vec::from_iter(words.iter().map(with_home));
            for (at, new) in
                self.arguments(&Vec::from_iter(values.iter().map(OsString::as_os_str))).into_iter().rev()
            {
                let typed = &text.as_bytes()[words[at].span.clone()];
                turned.splice(words[at].span.clone(), requoted(&new, typed));
            }
        }
        OsString::from_vec(turned)
    }
}

fn is_assignment(word: &OsStr) -> bool {
    let is_name = |name: &OsString| {
        !name.is_empty() && name.as_bytes().iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    environment::split(word).is_some_and(|(name, _)| is_name(&name))
}

/// The program, and the first word that is a script by its ending or by standing after an interpreter.
fn program_and_script(words: &[&OsStr]) -> Vec<usize> {
    let Some(program) = words.first() else { return Vec::new() };
    let interprets = |word: &OsStr| {
        let name = shell_text::program_name(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        INTERPRETERS.contains(&name) || shell_text::is_shell(word)
    };
    if ["cd", "pushd", "."].iter().any(|builtin| program == builtin) {
        return Vec::from_iter((words.len() > 1).then_some(words.len().min(2) - 1));
    }
    let mut is_interpreted = false;
    for (at, word) in words.iter().enumerate() {
        let is_option = word.as_bytes().starts_with(b"-");
        let module = words.get(at + 1).and_then(|module| module.to_str()?.split('.').next());
        if is_interpreted && *word == "-m" && module.is_some_and(|name| RUNNER_MODULES.contains(&name)) {
            // Its options may name other files before the script.
            is_interpreted = false;
        } else if is_interpreted && (*word == "-c" || *word == "-m") {
            break;
        } else if !is_option
            && (frozen::is_source(Path::new(word)) || (is_interpreted && word.as_bytes().contains(&b'/')))
        {
            return vec![0, at];
        }
        is_interpreted |= interprets(word);
    }
    vec![0]
}

/// As the shell will expand it, if it starts with the home folder.
fn with_home(word: &Word) -> OsString {
    let rest = ["~", "$HOME", "${HOME}"]
        .into_iter()
        .find_map(|start| Path::new(&word.value).strip_prefix(start).ok());
    rest.and_then(in_home).map_or_else(|| word.value.clone(), Into::into)
}

/// A word in place of one that was typed so. Variables in that stay active, and an assignment stays one.
fn requoted(word: &OsStr, typed: &[u8]) -> Vec<u8> {
    let (name, value) = match environment::split(word).filter(|_| is_assignment(word)) {
        Some((name, value)) => ([name.as_bytes(), b"="].concat(), value),
        None => (Vec::new(), word.into()),
    };
    if !value.as_bytes().contains(&b'$') || typed.starts_with(b"'") || typed[name.len()..].starts_with(b"'") {
        return [name, quote(value)].concat();
    }
    let escaped = value
        .as_bytes()
        .iter()
        .flat_map(|&byte| b"\"\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]));
    name.into_iter().chain([b'"']).chain(escaped).chain([b'"']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_programs_scripts_folders_to_enter_and_search_paths_are_turned() {
        let mut turner = Turner {
            counterpart: |path: &Path| Some(Path::new("/copy").join(path.strip_prefix("/p").ok()?)),
        };
        for (typed, turned) in [
            (
                "python -u /p/t.py /p/other.py --out /p/out >/p/log",
                "python -u /copy/t.py /p/other.py --out /p/out >/p/log",
            ),
            ("python t.py /p/other.py", "python t.py /p/other.py"),
            ("/p/bin/train --config /p/c.yaml", "/copy/bin/train --config /p/c.yaml"),
            ("uv run torchrun --nproc 2 \"/p/t.py\"", "uv run torchrun --nproc 2 /copy/t.py"),
            ("python -m pkg /p/t.py; python3.11 /p/tool", "python -m pkg /p/t.py; python3.11 /copy/tool"),
            ("cd /p/sub && . /p/env.sh", "cd /copy/sub && . /copy/env.sh"),
            ("A=/p PYTHONPATH=/p/src:$PYTHONPATH make", "A=/p PYTHONPATH=\"/copy/src:$PYTHONPATH\" make"),
            ("bash -ec 'python /p/t.py $1'", "bash -ec 'python /copy/t.py $1'"),
        ] {
            assert_eq!(
                shlex::split(turner.text(typed.as_ref()).to_str().unwrap()),
                shlex::split(turned),
                "{typed}"
            );
        }
    }
}
