//! Each step of cleaning, pinned: stored models rely on what these assert.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Cleaner, Cleaning, Numbers};

fn clean_with(cleaner: &Cleaner, text: &str) -> String {
    let mut out = "KEPT".to_owned();
    cleaner.clean(text, &mut out);
    out.strip_prefix("KEPT").unwrap().to_owned()
}

/// Each text becomes its tokens after `change` to the defaults.
#[track_caller]
fn assert_cleans(change: impl FnOnce(&mut Cleaning), cases: &[(&str, &str)]) {
    let mut settings = Cleaning::default();
    change(&mut settings);
    let cleaner = Cleaner::with_replacements(&settings, Vec::new()).unwrap();
    cases.iter().for_each(|(text, tokens)| assert_eq!(clean_with(&cleaner, text), *tokens));
}

#[test]
fn the_defaults_keep_punctuation_emoji_and_numbers() {
    let cases = [
        ("  Don’t PAY $1,299.50 at 10:30!!\r\n", "don't pay $ 1,299.50 at 10:30 ! !"),
        ("'well-known'\t@user #Tag_1", "' well - known ' @ user # tag_1"),
        ("love❤\u{fe0f}it👍🏽🇺🇸👨‍👩‍👧 \u{fe0f}", "love ❤ it 👍🏽 🇺🇸 👨‍👩‍👧"),
        ("a\u{a0}b\u{200b}c\0d soft\u{ad}ly", "a b c d softly"),
        (" \n", ""),
    ];
    assert_cleans(|_| (), &cases);
}

#[test]
fn the_defaults_do_not_damage_other_languages() {
    let cases = [
        ("L'E\u{301}TÉ, Straße", "l'été , straße"),
        ("ΟΔΟΣ Привет", "οδος привет"),
        ("हिन्दी भाषा। می\u{200c}خواهم 한국어", "हिन्दी भाषा । می\u{200c}خواهم 한국어"),
        ("我爱iPhone手机。すごい", "我 爱 iphone 手 机 。 す ご い"),
        ("กินข้าว", "กิ น ข้ า ว"),
    ];
    assert_cleans(|_| (), &cases);
}

#[test]
fn html_goes_but_comparisons_and_addresses_stay() {
    let cases = [
        ("one<br /><BR>two <a href=\"x\">three</a>", "one two three"),
        ("<!DOCTYPE html><style>p {}</style>a<!-- <b> -->b<SCRIPT>if (1<2) x</Script>", "a b"),
        ("caf&eacute; &amp; &#128293; &lt;b&gt; R&D", "café & 🔥 < b > r & d"),
        ("x<y and y>z <3 <ann@example.org>", "x < y and y > z < 3 < ann @ example . org >"),
    ];
    assert_cleans(|_| (), &cases);
    assert_cleans(|steps| steps.drop_html = false, &[("<b>&amp;", "< b > & amp ;")]);
}

#[test]
fn each_step_on_characters_has_its_switch() {
    assert_cleans(|steps| steps.lowercase = false, &[("Été OK", "Été OK")]);
    assert_cleans(|steps| steps.normalize = false, &[("e\u{301} it’s", "e\u{301} it’s")]);
    assert_cleans(
        |steps| steps.drop_variation_selectors = false,
        &[("so\u{fe0f}\u{fe0f} ❤\u{fe0f}", "so \u{fe0f} \u{fe0f} ❤\u{fe0f}")],
    );
    assert_cleans(|steps| steps.ascii = true, &[("“Crème” 北京 🔥", "\" creme \" bei jing fire")]);
    assert_cleans(|steps| steps.split_words = false, &[("Well-known,  北京!", "well-known, 北京!")]);
}

#[test]
fn each_filter_has_its_switch() {
    let text = "Top 10, b4 €3.50 🔥!";
    assert_cleans(|steps| steps.numbers = Numbers::Mask, &[(text, "top 0 , b4 € 0 🔥 !")]);
    assert_cleans(|steps| steps.numbers = Numbers::Drop, &[(text, "top , b4 € 🔥 !")]);
    assert_cleans(|steps| steps.drop_punctuation = true, &[(text, "top 10 b4 € 3.50 🔥")]);
    assert_cleans(|steps| steps.drop_symbols = true, &[(text, "top 10 , b4 3.50 !")]);
}

#[test]
fn built_in_tables_replace_whole_tokens() {
    let emoticons =
        [("nice:) :-((( XD <3! ;P", "nice smile sad laugh love ! playful"), ("http://a 10:30", "http : / / a 10:30")];
    assert_cleans(|steps| steps.emoticons = true, &emoticons);
    assert_cleans(
        |steps| steps.slang = true,
        &[("IDK, w/ u w/o lollipop", "i do not know , with you without lollipop")],
    );
    assert_cleans(
        |steps| steps.contractions = true,
        &[("I’m sure Ann's won't, do n't", "i am sure ann's will not , do not")],
    );
    let places = ("NYC or TX, tx, Salem, OR, ME OR YOU", "new york city or texas , tx , salem , oregon , me or you");
    assert_cleans(|steps| steps.places = true, &[places]);
}

#[test]
fn stop_words_spare_negations() {
    let text = "This is not the film I didn't like";
    assert_cleans(|steps| steps.drop_stop_words = true, &[(text, "not film didn't like")]);
    assert_cleans(|steps| (steps.drop_stop_words, steps.keep_negations) = (true, false), &[(text, "film like")]);
    assert_cleans(
        |steps| (steps.drop_stop_words, steps.language) = (true, "de".into()),
        &[("Das ist nicht gut", "nicht gut")],
    );
    let unknown = Cleaning { language: "english".into(), ..Cleaning::default() }.validate().unwrap_err();
    assert!(unknown.to_string().starts_with("text.language is 'english', but must be one of ar,"));
}

#[test]
fn lemmas_are_dictionary_forms() {
    let cases = [
        ("Mice went hoping, hopping; cities were happier", "mouse go hope , hop ; city be happy"),
        ("his news this evening seed number glass", "his news this evening seed number glass"),
    ];
    assert_cleans(|steps| steps.lemmas = true, &cases);
}

#[test]
fn sentences_are_marked_without_capitals() {
    let text = "mr. j. doe paid 3.50 at shop.com. \"why?!\" he said。好";
    let tokens = "mr . j . doe paid 3.50 at shop . com . \" _eos_ why ? ! \" _eos_ he said 。 _eos_ 好";
    assert_cleans(|steps| steps.mark_sentences = true, &[(text, tokens)]);
}

#[test]
fn own_replacements_win_and_are_stored() {
    let table =
        [("LOL", "ha ha"), ("C++", "cpp"), ("🔥", "Hot!"), ("um", "")].map(|(form, to)| (form.into(), to.into()));
    let settings = Cleaning { slang: true, replacements: "gone.csv".into(), ..Cleaning::default() };
    let stored = serde_json::to_string(&Cleaner::with_replacements(&settings, table.into()).unwrap()).unwrap();
    assert_eq!(clean_with(&serde_json::from_str(&stored).unwrap(), "lol um c++, c 🔥 u"), "ha ha cpp , c hot ! you");
}

#[test]
fn the_word_lists_have_not_changed() {
    let languages = stop_words::available_languages().iter();
    let lists: String = languages.map(|language| stop_words::get(language).join(" ")).collect();
    let tables: String = super::lexicon::TABLES.iter().flat_map(|table| table.lines()).collect();
    let fingerprints = [lists, tables].map(|all| crate::fingerprint::fingerprint(all.as_bytes())[..12].to_owned());
    assert_eq!(fingerprints, ["41463c7bb763", "606fa826dfe6"]);
}

fn messy_text() -> impl Strategy<Value = String> {
    let pieces = "a|Z|It's|mice|3|1.5|.|,|!|'|’|<|>|<b>|&|amp;|&lt;|:)|w/|u|TX| | | |\n|\u{a0}|É|ß|Σ|北|ก|\u{e34}|❤|👍🏽|🇺|\u{fe0f}|…";
    prop::collection::vec(prop::sample::select(pieces.split('|').collect::<Vec<_>>()), 0..24)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn tokens_have_single_spaces_under_any_settings(text in prop_oneof![messy_text(), any::<String>()], on: [bool; 15]) {
        let mut settings = serde_json::to_value(Cleaning::default()).unwrap();
        let switches = settings.as_object_mut().unwrap().values_mut().filter(|value| value.is_boolean());
        switches.zip(on).for_each(|(switch, on)| *switch = on.into());
        let cleaner = Cleaner::with_replacements(&serde_json::from_value(settings).unwrap(), Vec::new()).unwrap();
        let tokens = clean_with(&cleaner, &text);
        prop_assert_eq!(tokens.split_whitespace().collect::<Vec<_>>().join(" "), tokens);
    }

    #[test]
    fn the_defaults_change_nothing_the_second_time(text in messy_text()) {
        let cleaner = Cleaner::with_replacements(&Cleaning::default(), Vec::new()).unwrap();
        let once = clean_with(&cleaner, &text);
        prop_assert_eq!(clean_with(&cleaner, &once), once);
    }

    #[test]
    fn the_fast_path_agrees_with_the_general_one(text in messy_text()) {
        let with = |table| clean_with(&Cleaner::with_replacements(&Cleaning::default(), table).unwrap(), &text);
        prop_assert_eq!(with(Vec::new()), with(vec![("unused".into(), String::new())]));
    }
}
