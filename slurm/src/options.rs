//! Reading the options of `sbatch` and `srun` as those programs do.

/// Each option's long name. A letter before it is its short name. `=` marks one that takes a value, and `?` one that may
/// take it after an `=`.
const SHARED: &str = "A:account= acctg-freq= b:begin= bb= bbf= D:chdir= cluster-constraint= M:clusters= comment= \
    C:constraint= container= contiguous S:core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c:cpus-per-task= deadline= \
    delay-boot= d:dependency= m:distribution= e:error= x:exclude= exclusive? export= B:extra-node-info= gpu-bind= gpu-freq= \
    G:gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= hint= H:hold i:input= J:job-name= L:licenses= \
    mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice? k:no-kill? \
    F:nodefile= w:nodelist= N:nodes= n:ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= \
    open-mode= o:output= O:overcommit s:oversubscribe p:partition= power= prefer= priority= profile= propagate? q:qos= Q:quiet \
    reboot reservation= signal= sockets-per-node= spread-job switches= tasks-per-node= test-only thread-spec= \
    threads-per-core= t:time= time-min= tmp= use-min-nodes v:verbose wckey=";
const OF_SBATCH: &str = "a:array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable \
    requeue share W:wait wait-all-nodes= workdir= wrap=";
const OF_SRUN: &str = "accel-bind= cpu-bind= cpu_bind= exact jobid= K:kill-on-bad-exit? l:label mpi= multi-prog overlap \
    E:preserve-env pty r:relative= u:unbuffered W:wait=";

#[derive(Clone, Copy)]
pub enum Program {
    Sbatch,
    Srun,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlurmOption {
    /// Its whole long name, or for an unknown option the name as it was typed.
    pub name: String,
    pub value: Option<String>,
    pub is_known: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("--{0} needs a value")]
    NoValue(String),
    #[error("there is no option -{0}")]
    UnknownLetter(char),
}

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    OptionalValue,
}

struct Known {
    letter: Option<char>,
    name: &'static str,
    takes: Takes,
}

impl SlurmOption {
    pub fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }
}

impl std::fmt::Display for SlurmOption {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "--{}", self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

fn known(program: Program) -> Vec<Known> {
    let own = match program {
        Program::Sbatch => OF_SBATCH,
        Program::Srun => OF_SRUN,
    };
    let entry = |word: &'static str| {
        let (letter, name) =
            word.split_once(':').map_or((None, word), |(letter, name)| (letter.chars().next(), name));
        let takes = match name.chars().last() {
            Some('=') => Takes::Value,
            Some('?') => Takes::OptionalValue,
            _ => Takes::Nothing,
        };
        Known { letter, name: name.trim_end_matches(['=', '?']), takes }
    };
    SHARED.split_whitespace().chain(own.split_whitespace()).map(entry).collect()
}

/// The options at the start of these words, and how many words they take up.
pub fn parse_options(program: Program, words: &[String]) -> Result<(Vec<SlurmOption>, usize), OptionError> {
    let (known, mut options, mut rest) = (known(program), Vec::new(), words);
    while let [word, after @ ..] = rest {
        let Some(typed) = word.strip_prefix('-').filter(|typed| !typed.is_empty()) else { break };
        rest = after;
        let mut add = |option: &Known, attached: Option<&str>| {
            let value = match attached {
                None if option.takes == Takes::Value => Some(
                    rest.split_off_first().ok_or_else(|| OptionError::NoValue(option.name.into()))?.clone(),
                ),
                attached => attached.map(String::from),
            };
            options.push(SlurmOption { name: option.name.into(), value, is_known: true });
            Ok(())
        };
        match typed.strip_prefix('-') {
            Some("") => break,
            Some(long) => {
                let (name, value) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                match by_name(&known, name) {
                    Some(option) => add(option, value)?,
                    None => options.push(SlurmOption {
                        name: name.into(),
                        value: value.map(Into::into),
                        is_known: false,
                    }),
                }
            }
            None => {
                for (at, letter) in typed.char_indices() {
                    let option = known.iter().find(|it| it.letter == Some(letter));
                    let option = option.ok_or(OptionError::UnknownLetter(letter))?;
                    if option.takes != Takes::Nothing {
                        add(option, Some(&typed[at + 1..]).filter(|attached| !attached.is_empty()))?;
                        break;
                    }
                    add(option, None)?;
                }
            }
        }
    }
    Ok((options, words.len() - rest.len()))
}

/// A start of a name counts if only one option has it.
fn by_name<'a>(known: &'a [Known], name: &str) -> Option<&'a Known> {
    let mut starting = known.iter().filter(|option| option.name.starts_with(name));
    let only = starting.next().filter(|_| starting.next().is_none());
    known.iter().find(|option| option.name == name).or(only)
}

/// The model and the count in `gpu:a100:2`, or for `--gpus` and its kin in `a100:2`. `None` if it names no GPUs.
pub fn gpus_in(option: &SlurmOption) -> Option<(Option<&str>, u32)> {
    let text = match option.name.as_str() {
        "gres" => option.text().split(',').find_map(|resource| {
            let rest =
                resource.trim_start_matches("gres/").trim_start_matches("gres:").strip_prefix("gpu")?;
            rest.strip_prefix(':').or(rest.is_empty().then_some("1"))
        })?,
        _ => option.text(),
    };
    let (model, count) = text.rsplit_once(':').map_or((None, text), |(model, count)| (Some(model), count));
    match count.parse() {
        Ok(count) => Some((model, count)),
        Err(_) => (model.is_none() && option.name == "gres" && !text.is_empty()).then_some((Some(text), 1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(program: Program, line: &str) -> String {
        let words = Vec::from_iter(line.split(' ').map(String::from));
        match parse_options(program, &words) {
            Ok((options, taken)) => {
                let options = options.iter().map(ToString::to_string);
                Vec::from_iter(options.chain(["|".into()]).chain(words[taken..].iter().cloned())).join(" ")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn options_are_read_in_every_spelling_up_to_the_command() {
        for (line, expected) in [
            ("-N1 -n 2 --time 5 --mem=1G x -N", "--nodes=1 --ntasks=2 --time=5 --mem=1G | x -N"),
            ("-ulK --job=a --exclusive x", "--unbuffered --label --kill-on-bad-exit --job=a --exclusive | x"),
            ("--out f --ntasks=1 -- -x", "--output=f --ntasks=1 | -x"),
            ("--time", "--time needs a value"),
            ("-é", "there is no option -é"),
        ] {
            assert_eq!(read(Program::Srun, line), expected);
        }
        assert_eq!(read(Program::Sbatch, "--job=a -W"), "--job-name=a --wait |");
    }
}
