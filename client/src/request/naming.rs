//! A job's default name, from its command.

use std::path::Path;

use gpudibs_jobs::Command;

/// Shell text that starts with one of these has no program to be named after.
const SHELL_WORDS: [&str; 8] = ["for", "while", "until", "if", "cd", "export", "set", "source"];
const SCRIPT_ENDINGS: [&str; 7] = ["py", "sh", "ipynb", "jl", "R", "lua", "js"];

/// The script or module that the command runs, or else its program.
pub fn default_name(command: &Command) -> String {
    let words: Vec<String> = match command {
        Command::Argv(words) => words.iter().map(ToString::to_string).collect(),
        Command::Shell(text) => text
            .to_string()
            .split(|c: char| c.is_whitespace() || "'\";&|()".contains(c))
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .collect(),
    };
    let stem = |word: &str| Some(Path::new(word).file_stem()?.to_str()?.to_owned());
    let is_script = |word: &str| {
        !word.contains([' ', '='])
            && Path::new(word)
                .extension()
                .is_some_and(|ending| SCRIPT_ENDINGS.iter().any(|known| ending == *known))
    };
    let runs_python = words.iter().any(|word| word.contains("python") || word.ends_with("torchrun"));
    let script = words.iter().enumerate().find_map(|(at, word)| match words.get(at + 1) {
        Some(module) if word == "-m" && runs_python && !module.starts_with("torch.distributed") => {
            module.rsplit('.').next().map(Into::into)
        }
        _ => stem(word).filter(|_| is_script(word)),
    });
    let program = || words.iter().find(|word| !word.contains('=')).and_then(|word| stem(word));
    script
        .or_else(|| program().filter(|name| !SHELL_WORDS.contains(&name.as_str())))
        .unwrap_or_else(|| "job".into())
}

#[cfg(test)]
mod tests {
    use gpudibs_pool::OsText;

    use super::*;

    #[test]
    fn the_name_is_the_script_the_module_or_the_program() {
        for (line, name) in [
            ("python train.py --config a.py", "train"),
            ("torchrun --nproc-per-node 2 src/fit.py", "fit"),
            ("python -m torch.distributed.run big.py", "big"),
            ("python3 -u -m lab.evaluate", "evaluate"),
            ("SEED=1 /usr/bin/make all", "make"),
            ("for x in a b", "job"),
        ] {
            assert_eq!(default_name(&Command::Argv(line.split(' ').map(OsText::new).collect())), name);
            assert_eq!(default_name(&Command::Shell(OsText::new(line))), name);
        }
    }
}
