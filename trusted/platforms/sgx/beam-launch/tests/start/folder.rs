//! A release's folder, with only the files that starting it looks at.

use std::fs;

use donjon_sgx_beam_launch::{CommandBuilder, EmulatorCommand};

pub struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[&str]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("releases/start_erl.data", "13.1 1");
        for file in ["app.rel", "start.boot", "vm.args", "sys.config"].iter().chain(files) {
            folder.write(&format!("releases/1/{file}"), "");
        }
        folder
    }

    pub fn relx() -> Self {
        let folder = Self::with(&[]);
        folder.write("bin/install_upgrade.escript", "");
        folder
    }

    pub fn mix() -> Self {
        Self::with(&["elixir", "start_clean.boot"])
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Gives the file's path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self.path(name)
    }

    pub fn start(
        &self,
        variables: &[(&str, &str)],
        arguments: &[&str],
    ) -> Result<EmulatorCommand, String> {
        let variables = variables.iter().map(|(name, it)| (name.to_string(), it.to_string()));
        let arguments: Vec<_> = arguments.iter().map(|it| it.to_string()).collect();
        CommandBuilder::release(self.0.path().to_str().unwrap(), variables.collect())
            .and_then(|command| command.finish(None, &arguments))
            .map_err(|fault| fault.message)
    }
}

/// Whether these words stand together on the command line.
pub fn has(launch: &EmulatorCommand, words: &[&str]) -> bool {
    launch.line.windows(words.len()).any(|window| window == words)
}

#[track_caller]
pub fn assert_refused(started: Result<EmulatorCommand, String>, message: &str) {
    let error = started.unwrap_err();
    assert!(error.contains(message), "{error}");
}

/// Checks how each notice begins.
#[track_caller]
pub fn assert_notices(launch: &EmulatorCommand, starts: &[&str]) {
    let notices = &launch.notices;
    let all_match = notices.iter().zip(starts).all(|(notice, start)| notice.starts_with(start));
    assert!(all_match && notices.len() == starts.len(), "{notices:#?}");
}
