"""The words in creator credits that identify nobody by themselves."""

from fairad.data.text_normalization import UNKNOWN_VALUE_TOKENS, extract_normalized_tokens, parse_token_set

_DESCRIPTION_TOKENS = parse_token_set(
    "follower followers workshop studio circle school style manner imitator pupil assistant assistants copy copyist "
    "attributed attr attrib ascribed formerly possibly probably perhaps after by to in generation posthumous called "
    "also known as completed his her son active born died fl ca circa about century early mid late half quarter "
    "first second last artist artists painter painters maker author various not no atelier ecole entourage suiveur "
    "apres attribue peintre artiste werkstatt schule umkreis nachfolger nach zugeschrieben maler kunstler navolger "
    "omgeving naar toegeschreven aan schilder scuola bottega cerchia seguace pittore escuela taller pintor autor "
    "sir dame lord lady baron dr mr mrs fra elder younger jr sr junior senior the of others collaborators"
)
PARTICLE_TOKENS = parse_token_set("van von der den de di da del della dei du des la le ter ten el al y ii iii iv")
MASTER_TOKENS = parse_token_set("master meister meester maitre maestro")
GEOGRAPHIC_TOKENS = parse_token_set(
    "north northern south southern east eastern west western central upper lower european asian african american "
    "australian austrian belgian bohemian british burgundian byzantine canadian catalan chinese czech danish dutch "
    "egyptian english finnish flemish franco french german greek hungarian indian iranian irish islamic italian "
    "japanese korean mexican mughal nepalese netherlandish norwegian ottoman persian polish portuguese russian "
    "scottish spanish swedish swiss tibetan turkish welsh continental colonial bolognese emilian ferrarese "
    "florentine genoese lombard milanese neapolitan roman sienese tuscan umbrian venetian veneto antwerp italy "
    "france germany spain england netherlands flanders china japan india francaise francais flamande flamand "
    "italienne italien hollandaise allemande deutsch deutscher deutsche flamisch flamischer italienisch "
    "italienischer niederlandisch niederlandischer franzosisch vlaams vlaamse hollands hollandse italiana italiano "
    "fiorentina fiorentino veneta lombarda romana fiammingo fiamminga espanola espanol"
)
PROPRIETOR_TOKENS = parse_token_set(
    "company companies co cie compagnie compania associate associates assoc associati partner partners partnership "
    "brother brothers bro bros sister sisters sons daughter daughters family successors freres fils famille "
    "gebruder gebr sohne familie zonen fratelli figli hermanos hijos "
    "ltd limited inc incorporated llc plc corp corporation gmbh"
)
"""Words that make the name before them a firm or a family."""
FIRM_TOKENS = PROPRIETOR_TOKENS | parse_token_set(
    "firm studios workshops group collective manufactory manufacture manufacturer manufacturers manufacturing mfg "
    "manufaktur factory works foundry press publisher publishers publishing architects"
)
SURNAME_FIRM_TOKENS = parse_token_set("co press brothers family")
"""The firm tokens that are also surnames."""
TRADE_TOKENS = parse_token_set(
    "glass glassworks pottery potteries porcelain ceramics tile silver plate iron furniture textile printing "
    "lithographic lithographing engraving photographic decorating art arts design"
)
"""Within the name of a firm, these do not identify it. Elsewhere they may be surnames."""
QUALIFIER_TOKENS = UNKNOWN_VALUE_TOKENS | _DESCRIPTION_TOKENS | FIRM_TOKENS


def has_firm_token(text: str) -> bool:
    return not FIRM_TOKENS.isdisjoint(extract_normalized_tokens(text))
