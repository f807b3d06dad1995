//! Recognising files that look like secrets, which are not sent to a host unless `sync.include` names them.

use std::io::Read;
use std::path::Path;

const NAMES: [&str; 22] = [
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    ".netrc",
    ".pypirc",
    ".npmrc",
    ".pgpass",
    ".git-credentials",
    "id_rsa",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.ppk",
    "*.token",
    ".token",
    "kaggle.json",
    "credentials",
    "rclone.conf",
];
/// File names that mark a secret, with any extension.
const STEMS: [&str; 9] = [
    "secret",
    "secrets",
    ".secrets",
    "credentials",
    "token",
    "hf_token",
    "api_key",
    "api_keys",
    "service-account",
];
/// At the end of the stem of a text file, as in `wandb_api_key.txt`.
const LAST_WORDS: [&str; 9] = [
    "api_key",
    "apikey",
    "access_key",
    "private_key",
    "_token",
    "secret",
    "secrets",
    "password",
    "credentials",
];
const TEXT_ENDINGS: [&str; 6] = ["", "txt", "json", "yaml", "yml", "toml"];
const FOLDERS: [&str; 6] = [".ssh", ".aws", ".gnupg", ".kube", ".secrets", "secrets"];
const TEMPLATE_ENDINGS: [&str; 4] = ["example", "sample", "template", "dist"];

/// Whether a file looks like a secret, by its path under `root` or by a private key at its start.
pub fn looks_secret(root: &Path, name: &Path) -> bool {
    let file = name.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let (stem, ending) = file.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).unwrap_or((&file, ""));
    // A module named token.py is code. One named secrets.py is seldom anything but keys.
    if TEMPLATE_ENDINGS.contains(&ending)
        || (gpudibs_jobs::frozen::is_source(name) && !stem.starts_with("secret"))
    {
        return false;
    }
    NAMES.iter().any(|known| glob::Pattern::new(known).is_ok_and(|pattern| pattern.matches(&file)))
        || STEMS.contains(&stem)
        || (TEXT_ENDINGS.contains(&ending)
            && LAST_WORDS.iter().any(|word| stem.replace('-', "_").ends_with(word)))
        || name
            .parent()
            .is_some_and(|folders| folders.iter().any(|folder| FOLDERS.iter().any(|known| folder == *known)))
        || has_private_key(&root.join(name))
}

fn has_private_key(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start));
    read.is_ok()
        && ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"]
            .iter()
            .any(|mark| String::from_utf8_lossy(&start).contains(mark))
}
