//! Reads PEM, even if an editor, a mailer or another system has changed its layout.

use pem::{EncodeConfig, LineEnding, Pem};
use zeroize::{Zeroize, Zeroizing};

use crate::{Error, Result};

const BEGIN: &str = "-----BEGIN ";

/// One block, which is wiped when it is dropped.
pub struct Block(Pem);

impl Block {
    pub fn label(&self) -> String {
        self.0.tag().to_ascii_uppercase()
    }

    pub fn contents(&self) -> &[u8] {
        self.0.contents()
    }

    /// Whether it is encrypted as OpenSSL did before PKCS#8, with the cipher in a header.
    pub fn has_cipher(&self) -> bool {
        self.0.headers().get("DEK-Info").is_some()
    }

    pub fn tidy(&self) -> Zeroizing<String> {
        encode(&self.0).into()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        std::mem::replace(&mut self.0, Pem::new("", [])).into_contents().zeroize();
    }
}

pub fn pem(label: &str, der: &[u8]) -> String {
    encode(&Pem::new(label, der))
}

fn encode(block: &Pem) -> String {
    pem::encode_config(block, EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// `None` if the file is not PEM.
pub fn blocks(file: &[u8]) -> Result<Option<Vec<Block>>> {
    let text = Zeroizing::new(encoding_rs::UTF_8.decode(file).0.into_owned());
    let count = text.matches(BEGIN).count();
    if count == 0 {
        return Ok(None);
    }
    // An empty line means something only where it ends the headers.
    let mut tidy = Zeroizing::new(String::with_capacity(2 * text.len() + 2));
    for line in text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()) {
        tidy.extend([line, if line.starts_with("DEK-Info:") { "\n\n" } else { "\n" }]);
    }
    let blocks: Vec<_> = pem::parse_many(&*tidy).into_iter().flatten().map(Block).collect();
    if blocks.len() != count {
        return Err(Error::Damaged("a PEM block"));
    }
    Ok(Some(blocks))
}
