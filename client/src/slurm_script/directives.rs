//! Finding a script's `#SBATCH` lines as `sbatch` does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use gpudibs_pool::text;
use gpudibs_slurm::options::{Program, SlurmOption, parse_options};

const MARK: &str = "#SBATCH";

#[derive(Default)]
pub struct Directives {
    /// Each with its line.
    pub options: Vec<(usize, SlurmOption)>,
    /// The lines that Slurm too takes for comments, since they are indented or follow the first command.
    pub out_of_place: Vec<usize>,
    pub faults: Vec<(usize, String)>,
}

impl Directives {
    pub fn of(script: &str) -> Directives {
        let (mut found, mut has_begun) = (Directives::default(), false);
        for (number, line) in (1..).zip(script.lines()) {
            match line.strip_prefix(MARK).filter(|_| !has_begun) {
                Some(words) => found.add(number, words),
                None if line.trim_start().starts_with(MARK) => found.out_of_place.push(number),
                None => has_begun |= !line.trim().is_empty() && !line.trim_start().starts_with('#'),
            }
        }
        found
    }

    fn add(&mut self, line: usize, text: &str) {
        // Text that is pasted from a web page often has spaces that do not break.
        let Some(words) = shlex::split(&text.replace('\u{a0}', " ")) else {
            return self.faults.push((line, "a quote is not closed".into()));
        };
        match parse_options(Program::Sbatch, &words) {
            Ok((_, taken)) if ["hetjob", "packjob"].iter().any(|it| words[taken..] == [*it]) => {
                self.faults.push((line, "a job cannot have parts that ask for different things".into()))
            }
            Ok((_, taken)) if taken < words.len() => {
                self.faults.push((line, format!("`{}` is no option; a comment starts with #", words[taken])))
            }
            Ok((options, _)) => self.options.extend(options.into_iter().map(|option| (line, option))),
            Err(error) => self.faults.push((line, error.to_string())),
        }
    }
}

/// Whether the file starts as a script for Slurm does.
pub fn has_directives(path: &Path) -> bool {
    let mut start = Vec::new();
    path.is_file()
        && File::open(path).and_then(|file| file.take(16 << 10).read_to_end(&mut start)).is_ok()
        && !Directives::of(&text::decode(&start)).options.is_empty()
}
